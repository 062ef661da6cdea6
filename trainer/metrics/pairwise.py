"""Concordance metrics: the share of the pairs of rows in which the higher target has the higher score."""

import numpy as np

from features.runtime.compiled import compiled
from trainer.metrics.group_rows import RECORD, GroupBuffer, to_records
from trainer.metrics.registry import Metric, ScoredRows, register_metric

MAX_SAMPLED_ROWS = 2**22


class GroupedConcordance(Metric):
    """A base for the mean concordance of the groups of `metrics.group_by`, each weighted by its rows."""

    def __init__(self) -> None:
        self.buffer = GroupBuffer()

    def result(self) -> dict[str, float]:
        weighted_sum, row_count = np.sum([_concordance(records) for records in self.buffer.partitions()], axis=0)
        return dict.fromkeys(self.reports, float(weighted_sum / row_count)) if row_count else {}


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
        self._row_count = 0
        self._sampled_share = 1.0
        self._rng = np.random.default_rng(0)

    def add(self, rows: ScoredRows) -> None:
        assert rows.targets is not None
        records = to_records(0, rows.targets, rows.logits)
        self._sample.append(records[self._rng.random(len(records)) < self._sampled_share])
        self._row_count += len(self._sample[-1])
        if self._row_count > MAX_SAMPLED_ROWS:
            half = np.concatenate([part[self._rng.random(len(part)) < 0.5] for part in self._sample])
            self._sample, self._row_count = [half], len(half)
            self._sampled_share /= 2

    def result(self) -> dict[str, float]:
        weighted_sum, row_count = _concordance(np.concatenate(self._sample))
        return {"xauc": weighted_sum / row_count} if row_count else {}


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
