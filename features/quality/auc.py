"""Exact AUC. A binned one is far off when positives are rare."""

import numpy as np


def auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns the chance that a positive outscores a negative, a tie counting half. None unless both are present."""
    positives, negatives = scores[labels == 1], np.sort(scores[labels == 0])
    if not len(positives) or not len(negatives):
        return None
    twice_outscored = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(twice_outscored.mean() / 2 / len(negatives))
