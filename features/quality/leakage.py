"""Detects label leakage: a feature that almost equals the label, such as an outcome that is logged in the same row."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged
from features.quality.auc import auc

SUSPICIOUS_AUC = 0.97
"""A feature whose AUC alone is this high is suspected, whatever the others score."""
STRONG_AUC = 0.85
SUSPICIOUS_LEAD = 0.2
"""A feature of `STRONG_AUC` or more is suspected if its AUC is this far above that of every other feature."""
MIN_ROWS_PER_CLASS = 10


def suspected_leaks(aucs: Mapping[str, float | None]) -> dict[str, str]:
    """Returns the features that may leak the label, given each one's AUC alone.

    Each comes with words that complete "it predicts the label". Almost perfect features are not compared with the
    others, so that one leak does not hide another.
    """
    known = {name: value for name, value in aucs.items() if value}
    suspects = {name: f"almost perfectly (AUC {value:.3f})" for name, value in known.items() if value >= SUSPICIOUS_AUC}
    others = sorted(((value, name) for name, value in known.items() if name not in suspects), reverse=True)
    if len(others) > 1:
        (best, name), (next_best, _) = others[:2]
        if best >= STRONG_AUC and best - next_best >= SUSPICIOUS_LEAD:
            suspects[name] = f"far better than the other features (AUC {best:.3f} against {next_best:.3f})"
    return suspects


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
