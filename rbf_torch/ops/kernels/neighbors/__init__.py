"""Kernels for the nearest-centre search and for K-means."""
