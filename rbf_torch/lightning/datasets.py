"""The small data sets that come inside scikit-learn, as tables."""

import numpy as np
import pyarrow as pa

from rbf_torch.tables.column import Column
from rbf_torch.tables.table import Table

DATASETS = ("digits", "iris", "wine", "breast_cancer", "diabetes")
TARGET = "target"


def load_dataset(name: str) -> Table:
    """One of `DATASETS`, with its labels or values in the last column, `target`."""
    if name not in DATASETS:
        raise ValueError(f"`dataset` must be one of {', '.join(DATASETS)}, not {name!r}.")
    from sklearn import datasets  # Slow to import, and most tables are files.

    bunch = getattr(datasets, f"load_{name}")()
    target = (
        np.asarray(bunch.target_names)[bunch.target] if "target_names" in bunch else bunch.target
    )
    columns = tuple(Column(pa.array(part)) for part in (*bunch.data.T, target))
    names = (*map(str, bunch.feature_names), TARGET)
    return Table(name, names, True, columns, np.arange(len(target)))
