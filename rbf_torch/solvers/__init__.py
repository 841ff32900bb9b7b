"""Least squares, and the choice of its ridge."""
