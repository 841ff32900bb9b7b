"""Nearest-centre search, and sums over the rows of each cluster."""
