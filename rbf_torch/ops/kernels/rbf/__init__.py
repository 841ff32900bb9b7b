"""Kernels for activations, their readout and their gradients."""
