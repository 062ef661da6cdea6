"""Metrics of lists of recommendations: each is a mean over the queries, but for coverage."""

from collections.abc import Sequence

import numpy as np

from features.columns.arrays import fast_isin
from trainer.config.sections.tasks import AT_K


class RankedMetrics:
    def __init__(self, ks: Sequence[int], items: int) -> None:
        self.ks, self.queries, self._sums = np.array(ks), 0, np.zeros((len(AT_K) - 1, len(ks)))
        self._gains = 1 / np.log2(np.arange(max(ks)) + 2)
        self._ideal, self._best_ranks = np.cumsum(self._gains), np.full(items, max(ks))
        self.recalls: list[float] = []
        """Each query's, at the first k."""

    def add(self, answer: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
        """Both hold places in the catalogue. A wanted item that it lacks is -1, and counts as missed.

        Gives the query's own metrics at the first k, if it counts.
        """
        if not len(wanted):
            return None
        self.queries += 1
        self._best_ranks[answer] = np.minimum(self._best_ranks[answer], np.arange(len(answer)))
        if len(ranks := np.flatnonzero(fast_isin(answer, wanted))):
            within = ranks[:, None] < self.ks
            ndcg = self._gains[ranks] @ within / self._ideal[np.minimum(self.ks, len(wanted)) - 1]
            self._sums += (own := np.array([within.sum(0) / len(wanted), within[0], ndcg, within[0] / (ranks[0] + 1)]))
            self.recalls.append(float(own[0, 0]))
            return own[:, 0]
        self.recalls.append(0)
        return np.zeros(len(self._sums))

    def result(self) -> dict[str, float]:
        if not self.queries:
            return {}
        values = np.vstack([self._sums / self.queries, [(self._best_ranks < k).mean() for k in self.ks]])
        return {
            f"{name}_at_{k}": float(value)
            for k, column in zip(self.ks, values.T, strict=True)
            for name, value in zip(AT_K, column, strict=True)
        }
