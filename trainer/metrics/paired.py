"""The difference between two models' metrics on the same rows, with a confidence interval."""

from collections.abc import Callable

import numpy as np
from scipy import stats

GROUPS, CONFIDENCE = 50, 0.95
Measure = Callable[[np.ndarray], float]
"""From a weight of 0 or 1 for each row. NaN if those rows do not define it."""


def auc_measure(labels: np.ndarray, scores: np.ndarray) -> Measure:
    ranks = np.unique(scores, return_inverse=True)[1]

    def measure(weights: np.ndarray) -> float:
        positives, negatives = (np.bincount(ranks, weights * (labels == own)) for own in (1, 0))
        pairs = positives.sum() * negatives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan

    return measure


def mean_measure(values: np.ndarray) -> Measure:
    return lambda weights: float(values @ weights / weights.sum()) if weights.any() else np.nan


def difference(first: Measure, second: Measure, clusters: np.ndarray) -> dict[str, float | None] | None:
    """The second less the first, by a jackknife that leaves out one of `GROUPS` groups of whole clusters at a time.

    `clusters` are hashes. The interval is None if there are too few of them.
    """
    a, b = (measure(np.ones(len(clusters))) for measure in (first, second))
    if np.isnan(a):
        return None
    groups = clusters % GROUPS
    without = np.array([second(kept := (groups != own) * 1.0) - first(kept) for own in np.unique(groups)])
    found: dict[str, float | None] = {"a": a, "b": b, "difference": b - a, "low": None, "high": None}
    if len(without) > 2 and not np.isnan(without).any():
        margin = float(
            stats.t.ppf((1 + CONFIDENCE) / 2, len(without) - 1) * np.sqrt((len(without) - 1) * without.var())
        )
        found |= {"low": b - a - margin, "high": b - a + margin}
    return found
