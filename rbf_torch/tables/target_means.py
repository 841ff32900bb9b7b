"""Encoding a category by the mean of its rows' targets."""

import numpy as np

# Each is a dimension, and a few outputs or classes already tell the categories apart.
MAX_TARGET_COLUMNS = 16
# A training row's target means come from the rows of the other folds.
_FOLD_COUNT = 10


def make_target_matrix(y: np.ndarray, is_classification: bool) -> np.ndarray:
    """Return the columns (N, K) whose means encode a category: the commonest classes, or `y`."""
    if not is_classification:
        return y.reshape(len(y), -1)[:, :MAX_TARGET_COLUMNS].astype(np.float64)
    labels, first_rows, counts = np.unique(y, return_index=True, return_counts=True)
    labels = labels[np.lexsort((first_rows, -counts))][
        : np.clip(len(labels) - 1, 1, MAX_TARGET_COLUMNS)
    ]
    return (y[:, None] == labels).astype(np.float64)


def compute_target_means(indices: np.ndarray, y: np.ndarray, category_count: int) -> np.ndarray:
    """Return each category's mean of `y`, shrunk by empirical Bayes, and last the overall mean."""
    indices, mean = indices % (category_count + 1), y.mean(0)
    counts = np.bincount(indices, minlength=category_count + 1)[:, None]
    sums = np.stack([np.bincount(indices, column, len(counts)) for column in (y - mean).T], 1)
    # The analysis of variance gives the variances within and between the categories.
    explained, used_count = (sums**2 / np.maximum(counts, 1)).sum(0), np.count_nonzero(counts)
    within = np.maximum(len(y) * y.var(0) - explained, 0) / max(len(y) - used_count, 1)
    between = np.maximum((explained - used_count * within) / len(y), within / len(y))
    means = mean + sums * between / np.maximum(counts * between + within, 1e-300)
    return np.vstack([means[:-1], mean])


def write_out_of_fold_means(
    x: np.ndarray,
    columns: list[tuple[np.ndarray, np.ndarray]],
    y: np.ndarray,
    groups: np.ndarray | None,
) -> None:
    """Recompute the target means of the training rows `x` without each row's own fold.

    `columns` holds, for each such column, its category indices (N,) and its view (N, K) of `x`.
    """
    y, rng = make_target_matrix(y, y.dtype.kind != "f"), np.random.default_rng(0)
    category_count = max(indices.max() for indices, _ in columns) + 1
    ids = _find_copies(x, y, category_count) if groups is None else np.asarray(groups)
    folds = rng.permutation(ids.max() + 1)[ids] % _FOLD_COUNT
    for is_left_out in (folds == fold for fold in np.unique(folds)):
        for indices, out in columns:
            means = np.zeros((category_count + 1, 1))
            if not is_left_out.all():
                means = compute_target_means(indices[~is_left_out], y[~is_left_out], category_count)
            # The overall mean differs between folds in the direction opposite to their own targets.
            out[is_left_out] = (means - means[-1] + y.mean(0))[indices[is_left_out]]


def _find_copies(x: np.ndarray, y: np.ndarray, category_count: int) -> np.ndarray:
    """Return ids (N,) that are equal for the copies of a row, whose target must not encode it."""
    keys = np.zeros(len(x), np.uint64)
    for column in x.T:
        keys = (keys ^ keys >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15) + column.view(
            np.uint64
        )
    _, first_rows, ids = np.unique(keys, return_index=True, return_inverse=True)
    # Rows that are equal by chance differ in their targets, or have little but the category.
    conflict_count = (y != y[first_rows[ids]]).any(1).sum()
    are_copies = 10 * conflict_count < len(x) - len(first_rows) and len(first_rows) > category_count
    return ids if are_copies else np.arange(len(x))
