"""Which rows of a table are held out to score a model."""

import numpy as np

from rbf_torch.fitting.splits import Grouping, find_first_rows

# The automatic fraction, and the rows beyond which a score gains little from more.
FRACTION = 0.2
MAX_ROWS = 2000
# A score on fewer rows says nothing.
MIN_ROWS = 4


def hold_out_rows(
    row_count: int, fraction: float | None, seed: int, classes: np.ndarray | None
) -> np.ndarray:
    """Return a mask (N,) of about `fraction` of the rows, or of an automatic number.

    Given each row's class index, `classes` (N,), every class gives that fraction and keeps a row.
    Checkpoints recompute this mask from `seed`, so it must not change.
    """
    count = min(int(FRACTION * row_count), MAX_ROWS)
    count = count if fraction is None else round(fraction * row_count)
    mask = np.zeros(row_count, bool)
    if count < (MIN_ROWS if fraction is None else 1):
        return mask
    order = np.random.default_rng(seed).permutation(row_count)
    strata = np.zeros(row_count, int) if classes is None else classes
    order = order[np.argsort(strata[order], kind="stable")]
    # Even steps along the rows, shuffled within their classes, take each class's part to a row.
    mask[order[((np.arange(count) + 0.5) * row_count / count).astype(int)]] = True
    mask[order[np.unique(strata[order], return_index=True)[1]]] = False
    return mask


def hold_out_groups(
    grouping: Grouping, count: int, seed: int, classes: np.ndarray | None
) -> np.ndarray:
    """Return a mask (N,) of about `count` rows: the latest, or whole groups at random."""
    ids = grouping.ids.numpy()
    if grouping.validation == "time":
        ids = ids.argsort(kind="stable").argsort()
        mask = ids >= len(ids) - count
    else:
        first_rows = find_first_rows(grouping.ids).numpy()
        strata = None if classes is None else classes[first_rows]
        fraction = max(count / len(ids), 1 / len(first_rows))
        mask = hold_out_rows(len(first_rows), fraction, seed, strata)[ids]
    if classes is None:
        return mask
    # Every class keeps a row to train on.
    labels, first_rows = np.unique(classes, return_index=True)
    return mask & ~np.isin(ids, ids[first_rows[~np.isin(labels, classes[~mask])]])
