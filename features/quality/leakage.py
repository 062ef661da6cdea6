"""Detects label leakage: a feature that almost equals the label, such as an outcome that is logged in the same row."""

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged
from features.quality.auc import auc

SUSPICIOUS_AUC = 0.97
MIN_ROWS_PER_CLASS = 10


def single_feature_auc(column: pa.Array | pa.ChunkedArray, labels: np.ndarray) -> float | None:
    """Returns the AUC of a feature alone, or None unless the labels are binary with enough of each class.

    The feature is target-encoded in two folds: each half of the rows is scored by its values' mean labels in the other
    half, so an id gains nothing from being rare. A numeric feature is also tried directly as the score.
    """
    positive = labels == 1
    if not np.isin(labels, (0, 1)).all() or min(positive.sum(), (~positive).sum()) < MIN_ROWS_PER_CLASS:
        return None
    labels = labels.astype(np.float64)  # so that the result does not depend on the type that they came in
    cells = Ragged.leaves(column)
    values = cells.values.to_numpy(zero_copy_only=False)
    distinct, codes = np.unique(values, return_inverse=True)
    empty_rows = np.flatnonzero(cells.lengths == 0)  # having no value counts as one more value
    codes = np.append(codes, np.full(len(empty_rows), len(distinct)))
    rows = np.append(cells.row_indices, empty_rows)

    halves = np.random.default_rng(0).integers(2, size=len(labels))[rows]
    label_means = np.zeros(len(codes))
    for half in (0, 1):
        in_other_half = halves != half
        positives = np.bincount(codes, in_other_half * labels[rows], len(distinct) + 1)
        counts = np.bincount(codes, in_other_half, len(distinct) + 1)
        label_means[halves == half] = ((positives + labels.mean()) / (counts + 1))[codes[halves == half]]
    by_label_means = auc(labels, np.bincount(rows, label_means) / np.bincount(rows)) or 0.0
    if values.dtype.kind != "f":
        return by_label_means
    by_value = auc(labels, np.bincount(cells.row_indices, values, len(labels))) or 0.0
    return max(by_label_means, by_value, 1 - by_value)
