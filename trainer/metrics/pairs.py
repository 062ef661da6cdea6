"""Metrics over pairs of rows: how often the one with the higher target has the higher score."""

import tempfile
from pathlib import Path

import numpy as np

from features.columns.arrays import split_by_group
from features.runtime.compiled import compiled

ROW = np.dtype([("group", np.int64), ("target", np.float64), ("score", np.float32)])
MOST_ROWS = 2**22
SPILL_FILES = 256


def rows_of(groups: np.ndarray | int, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Without those that lack a group or a target."""
    rows = np.empty(len(scores), ROW)
    rows["group"], rows["target"], rows["score"] = groups, targets, scores
    return rows[(rows["group"] >= 0) & ~np.isnan(rows["target"])]


class GroupedAgreement:
    """The mean over groups, each weighted by its rows. For a 0/1 target that is GAUC. It spills to disk, by group."""

    def __init__(self) -> None:
        self.held, self.count = [np.empty(0, ROW)], 0
        self.folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, rows: np.ndarray) -> None:
        self.held.append(rows)
        self.count += len(rows)
        if self.count > MOST_ROWS:
            self._spill()

    def _spill(self) -> Path:
        self.folder = self.folder or tempfile.TemporaryDirectory(prefix="recmill-groups-")
        rows, self.held, self.count = np.concatenate(self.held), [np.empty(0, ROW)], 0
        for number, own in split_by_group(rows, rows["group"] % SPILL_FILES):
            with open(Path(self.folder.name, str(number)), "ab") as file:
                own.tofile(file)
        return Path(self.folder.name)

    def result(self) -> float | None:
        if self.folder:
            with self.folder:
                total, weight = np.sum(
                    [_agreement(np.fromfile(f, ROW)) for f in sorted(self._spill().iterdir())], axis=0
                )
        else:
            total, weight = _agreement(np.concatenate(self.held))
        return float(total / weight) if weight else None


class SampledAgreement:
    """Over all pairs, which is xAUC. Past `MOST_ROWS` it keeps a random sample of half as many or more."""

    def __init__(self) -> None:
        self.held, self.count, self.share, self.rng = [np.empty(0, ROW)], 0, 1.0, np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        self.held.append(rows[self.rng.random(len(rows)) < self.share])
        self.count += len(self.held[-1])
        if self.count > MOST_ROWS:
            self.held, self.share = [own[self.rng.random(len(own)) < 0.5] for own in self.held], self.share / 2
            self.held = [np.concatenate(self.held)]
            self.count = len(self.held[0])

    def result(self) -> float | None:
        total, weight = _agreement(np.concatenate(self.held))
        return total / weight if weight else None


def _agreement(rows: np.ndarray) -> tuple[float, int]:
    rows = rows[np.lexsort((rows["target"], rows["group"]))]
    return _by_group(*(np.ascontiguousarray(rows[field]) for field in ("group", "target", "score")))


@compiled
def _by_group(groups: np.ndarray, targets: np.ndarray, scores: np.ndarray) -> tuple[float, int]:
    """Over the groups that have two targets, the sum of agreement times rows, and the rows. A tie counts half."""
    total, weight, start = 0.0, 0, 0
    while start < len(groups):
        stop = start + np.searchsorted(groups[start:], groups[start], "right")
        distinct = np.unique(scores[start:stop])
        ranks = np.searchsorted(distinct, scores[start:stop]) + 1
        tree = np.zeros(len(distinct) + 1, np.int64)  # Fenwick's, of the scores of the rows with lower targets
        agreeing, pairs, lower = 0.0, 0.0, 0
        for row in range(stop - start):
            while targets[start + lower] < targets[start + row]:
                node, lower = ranks[lower], lower + 1
                while node < len(tree):
                    tree[node] += 1
                    node += node & -node
            for node in (ranks[row] - 1, ranks[row]):
                while node:
                    agreeing += tree[node] / 2
                    node -= node & -node
            pairs += lower
        if pairs:
            total, weight = total + agreeing / pairs * (stop - start), weight + stop - start
        start = stop
    return total, weight
