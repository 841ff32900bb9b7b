"""Triton kernels. Importing any module here imports Triton, so callers do it late."""
