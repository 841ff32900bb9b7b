"""Users' tables to NumPy arrays and back: reading, encoding columns and writing predictions.

A message writes an argument's name in backticks, which the command replaces by its flag.
"""

from rbf_torch.tables.readers import read_table
from rbf_torch.tables.schema import Schema
from rbf_torch.tables.table import Table
from rbf_torch.tables.target import drop_missing_target
from rbf_torch.tables.writers import check_output, write_table

__all__ = ["Schema", "Table", "check_output", "drop_missing_target", "read_table", "write_table"]
