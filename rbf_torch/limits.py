"""Limits that hold for tables and for models alike."""

# Every class is an output that each row has a target for, and few would get a centre of their own.
MAX_CLASSES = 5000
