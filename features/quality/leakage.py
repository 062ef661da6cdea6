"""Finds features that all but equal the label, as outcomes logged beside it do."""

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged
from features.quality.auc import auc

SUSPICIOUS_AUC = 0.97
LEAST_OF_EACH_LABEL = 10


def single_feature_auc(column: pa.Array | pa.ChunkedArray, labels: np.ndarray) -> float | None:
    """The AUC of a feature alone; None if the labels are not enough of 0 and 1 to tell.

    Each half of the rows is scored by the label's mean for its values in the other half, so that an id that is
    merely rare gains nothing. Numbers are also taken as scores themselves.
    """
    positive = labels == 1
    if not np.isin(labels, (0, 1)).all() or min(positive.sum(), (~positive).sum()) < LEAST_OF_EACH_LABEL:
        return None
    cells = Ragged.leaves(column)
    values, rows = cells.values.to_numpy(zero_copy_only=False), cells.parents
    # Having no value is a value too.
    empty = np.flatnonzero(cells.lengths == 0)
    distinct, codes = np.unique(values, return_inverse=True)
    codes, owners = np.append(codes, np.full(len(empty), len(distinct))), np.append(rows, empty)
    half, means = np.random.default_rng(0).integers(2, size=len(labels))[owners], np.zeros(len(codes))
    for side in (0, 1):
        hits, counts = (np.bincount(codes, (half != side) * w, len(distinct) + 1) for w in (labels[owners], 1))
        means[half == side] = ((hits + labels.mean()) / (counts + 1))[codes[half == side]]
    found = auc(labels, np.bincount(owners, means) / np.bincount(owners)) or 0.0
    if values.dtype.kind == "f":
        direct = auc(labels, np.bincount(rows, values, len(labels))) or 0.0
        return max(found, direct, 1 - direct)
    return found
