"""K-means and self-organising maps."""
