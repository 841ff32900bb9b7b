"""Tiled tensor operations: the only code that knows about devices, back ends and precision."""
