"""The metrics of a retrieval model's top-k lists, such as `recall_at_10`."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from features.columns.arrays import fast_isin

QUERY_METRICS = ("recall", "hit_rate", "ndcg", "mrr")
"""Each is computed for every query, and reported as the mean."""
TOP_K_METRICS = (*QUERY_METRICS, "coverage")
"""Coverage is the share of the catalogue that is in any query's top k."""


def is_top_k(name: str) -> bool:
    """Whether the name is like `recall_at_10`."""
    metric, _, k = name.partition("_at_")
    return metric in TOP_K_METRICS and k.isdecimal()


class TopKMetrics:
    """Accumulates all of `TOP_K_METRICS` at each of `ks`, a query at a time."""

    def __init__(self, ks: Sequence[int], catalogue_size: int) -> None:
        self.ks = np.array(ks)
        self.recalls: list[float] = []
        """Each query's recall at the first k."""
        self._sums = np.zeros((len(QUERY_METRICS), len(ks)))
        self._gains = 1 / np.log2(np.arange(max(ks)) + 2)
        self._ideal_dcg = np.cumsum(self._gains)
        self._best_rank_of_item = np.full(catalogue_size, max(ks))

    def add(self, retrieved: np.ndarray, relevant: np.ndarray) -> np.ndarray | None:
        """Returns the query's `QUERY_METRICS` at the first k, or None if it has no relevant item and does not count.

        Both arrays hold indices in the catalogue. A relevant item that is not in it is -1, and counts as missed.
        """
        if not len(relevant):
            return None
        self._best_rank_of_item[retrieved] = np.minimum(self._best_rank_of_item[retrieved], np.arange(len(retrieved)))
        hit_ranks = np.flatnonzero(fast_isin(retrieved, relevant))
        if not len(hit_ranks):
            self.recalls.append(0)
            return np.zeros(len(QUERY_METRICS))
        in_top_k = hit_ranks[:, None] < self.ks  # [hits, ks]
        ndcg = self._gains[hit_ranks] @ in_top_k / self._ideal_dcg[np.minimum(self.ks, len(relevant)) - 1]
        values = np.array([in_top_k.sum(0) / len(relevant), in_top_k[0], ndcg, in_top_k[0] / (hit_ranks[0] + 1)])
        self._sums += values
        self.recalls.append(float(values[0, 0]))
        return values[:, 0]

    def merge(self, other: Self) -> None:
        """Takes in another rank's queries."""
        self.recalls += other.recalls
        self._sums += other._sums
        np.minimum(self._best_rank_of_item, other._best_rank_of_item, out=self._best_rank_of_item)

    def result(self) -> dict[str, float]:
        """Returns each `<metric>_at_<k>`, or nothing if no query counted."""
        if not self.recalls:
            return {}
        coverage = [(self._best_rank_of_item < k).mean() for k in self.ks]
        values = np.vstack([self._sums / len(self.recalls), coverage])
        return {
            f"{name}_at_{k}": float(value)
            for k, column in zip(self.ks, values.T, strict=True)
            for name, value in zip(TOP_K_METRICS, column, strict=True)
        }
