"""Concordance metrics: the share of the pairs of rows in which the higher target has the higher score."""

from typing import Self

import numpy as np

from features.runtime.compiled import compiled
from trainer.metrics.group_rows import RECORD, GroupedMetric, to_records
from trainer.metrics.registry import Metric, ScoredRows, register_metric

MAX_SAMPLED_ROWS = 2**22


class GroupedConcordance(GroupedMetric):
    """A base for the mean concordance of the groups of `metrics.group_by`, each weighted by its rows."""

    def sum_groups(self, records: np.ndarray) -> tuple[float, float]:
        return _concordance(records)


@register_metric
class GroupedAuc(GroupedConcordance):
    """GAUC: the AUC within each group."""

    kinds = ("binary",)
    reports = {"gauc": "higher"}  # noqa: RUF012
    needs = ("groups",)

    def add(self, rows: ScoredRows) -> None:
        assert rows.groups is not None
        self.buffer.add(to_records(rows.groups, rows.labels, rows.logits))


@register_metric
class GroupedXauc(GroupedConcordance):
    """The concordance with a numeric target within each group."""

    kinds = ("binary", "number")
    reports = {"grouped_xauc": "higher"}  # noqa: RUF012
    needs = ("groups", "targets")

    def add(self, rows: ScoredRows) -> None:
        assert rows.groups is not None and rows.targets is not None
        self.buffer.add(to_records(rows.groups, rows.targets, rows.logits))


@register_metric
class Xauc(Metric):
    """The concordance with a numeric target over all pairs. Past `MAX_SAMPLED_ROWS`, it keeps a random half."""

    kinds = ("binary", "number")
    reports = {"xauc": "higher"}  # noqa: RUF012
    needs = ("targets",)

    def __init__(self) -> None:
        self._sample = [np.empty(0, RECORD)]
        self._draws = [np.empty(0)]
        self._row_count = 0
        self._sampled_share = 1.0
        """The sample is the rows whose draws are below this."""

    def add(self, rows: ScoredRows) -> None:
        assert rows.targets is not None and rows.draws is not None
        sampled = (rows.draws < self._sampled_share) & ~np.isnan(rows.targets)
        self._sample.append(to_records(0, rows.targets[sampled], rows.logits[sampled]))
        self._draws.append(rows.draws[sampled])
        self._row_count += int(sampled.sum())
        if self._row_count > MAX_SAMPLED_ROWS:
            self._thin_sample()

    def merge(self, other: Self) -> None:
        self._sample += other._sample
        self._draws += other._draws
        self._sampled_share = min(self._sampled_share, other._sampled_share)
        self._thin_sample()

    def result(self) -> dict[str, float]:
        weighted_sum, row_count = _concordance(np.concatenate(self._sample))
        return {"xauc": weighted_sum / row_count} if row_count else {}

    def _thin_sample(self) -> None:
        draws = np.concatenate(self._draws)
        while (sampled := draws < self._sampled_share).sum() > MAX_SAMPLED_ROWS:
            self._sampled_share /= 2
        self._sample, self._draws = [np.concatenate(self._sample)[sampled]], [draws[sampled]]
        self._row_count = int(sampled.sum())


def _concordance(records: np.ndarray) -> tuple[float, int]:
    """Returns the sum of concordance times group size, and the row count, of the groups whose targets differ."""
    records = records[np.lexsort((records["target"], records["group"]))]
    return _sorted_concordance(*(np.ascontiguousarray(records[field]) for field in ("group", "target", "score")))


@compiled
def _sorted_concordance(groups: np.ndarray, targets: np.ndarray, scores: np.ndarray) -> tuple[float, int]:
    """The rows are sorted by group and then by target. A pair whose scores tie counts half."""
    total, rows, start = 0.0, 0, 0
    while start < len(groups):
        stop = start + np.searchsorted(groups[start:], groups[start], "right")
        distinct = np.unique(scores[start:stop])
        ranks = np.searchsorted(distinct, scores[start:stop]) + 1
        # A Fenwick tree that counts the score ranks of the `lower` rows whose targets are below this row's.
        tree = np.zeros(len(distinct) + 1, np.int64)
        concordant, pairs, lower = 0.0, 0.0, 0
        for row in range(stop - start):
            while targets[start + lower] < targets[start + row]:
                node, lower = ranks[lower], lower + 1
                while node < len(tree):
                    tree[node] += 1
                    node += node & -node
            for node in (ranks[row] - 1, ranks[row]):  # the mean of the counts with and without ties
                while node:
                    concordant += tree[node] / 2
                    node -= node & -node
            pairs += lower
        if pairs:
            total += concordant / pairs * (stop - start)
            rows += stop - start
        start = stop
    return total, rows
