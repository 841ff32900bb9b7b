"""Radial basis activations and their readout."""
