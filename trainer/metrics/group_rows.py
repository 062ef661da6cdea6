"""Metrics that need the rows of each group together, however many batches and ranks a group spans."""

import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from features.columns.arrays import split_by_group
from trainer.metrics.registry import Metric

RECORD = np.dtype([("group", np.int64), ("target", np.float64), ("score", np.float32)])
MAX_ROWS_IN_MEMORY = 2**22
SPILL_FILES = 256
"""How many files the rows are divided among, by group, when they do not fit in memory."""


def to_records(groups: np.ndarray | int, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns an array of `RECORD`, without the rows that lack a group or a target."""
    records = np.empty(len(scores), RECORD)
    records["group"], records["target"], records["score"] = groups, targets, scores
    return records[(records["group"] >= 0) & ~np.isnan(records["target"])]


class Peers(Protocol):
    """The ranks among which rows are divided. See `Ranks`."""

    count: int

    def any_of(self, *flags: bool) -> list[bool]: ...

    def exchange_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray: ...


class GroupBuffer:
    """Holds `RECORD`s in memory, and past `MAX_ROWS_IN_MEMORY` in temporary files, partitioned by group."""

    def __init__(self) -> None:
        self._batches = [np.empty(0, RECORD)]
        self._row_count = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, records: np.ndarray) -> None:
        """Takes in what `to_records` returned."""
        self._batches.append(records)
        self._row_count += len(records)
        if self._row_count > MAX_ROWS_IN_MEMORY:
            self._spill()

    def partitions(self, peers: Peers | None = None) -> Iterator[np.ndarray]:
        """Takes all records out, and yields them in unsorted arrays that each hold whole groups.

        With `peers`, all of which must call this, each group goes to one rank, with every rank's records of it.
        """
        count = peers.count if peers else 1
        has_spilled = peers.any_of(self._folder is not None)[0] if peers else self._folder is not None
        rounds = self._spilled_rounds(count) if has_spilled else [self._split_in_memory(count)]
        for by_rank in rounds:
            yield peers.exchange_arrays(by_rank) if peers else by_rank[0]

    def _take_records(self) -> np.ndarray:
        records = np.concatenate(self._batches)
        self._batches, self._row_count = [np.empty(0, RECORD)], 0
        return records

    def _split_in_memory(self, rank_count: int) -> list[np.ndarray]:
        records = self._take_records()
        by_rank = dict(split_by_group(records, records["group"] % rank_count))
        return [by_rank.get(rank, records[:0]) for rank in range(rank_count)]

    def _spilled_rounds(self, rank_count: int) -> Iterator[list[np.ndarray]]:
        """Yields a file's records for each rank at a time, and removes the files at the end."""
        folder = self._spill()
        assert self._folder
        with self._folder:
            for first in range(0, SPILL_FILES, rank_count):
                files = (folder / str(first + rank) for rank in range(rank_count))
                yield [np.fromfile(file, RECORD) if file.exists() else np.empty(0, RECORD) for file in files]
        self._folder = None

    def _spill(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="recmill-groups-")
        records = self._take_records()
        for number, partition in split_by_group(records, records["group"] % SPILL_FILES):
            with open(Path(self._folder.name, str(number)), "ab") as file:
                partition.tofile(file)
        return Path(self._folder.name)


class GroupedMetric(Metric):
    """A base for a weighted mean over groups. A subclass's `add` puts its records into `buffer`."""

    def __init__(self) -> None:
        self.buffer = GroupBuffer()
        self._sums = np.zeros(2)

    @abstractmethod
    def sum_groups(self, records: np.ndarray) -> tuple[float, float]:
        """Returns the weighted sum of the values of these whole groups, and the sum of their weights."""

    def finish_groups(self, peers: Peers | None = None) -> None:
        """Reduces the buffer to two sums. Every rank calls this after its last `add`, and before any `merge`."""
        for records in self.buffer.partitions(peers):
            if len(records):
                self._sums += self.sum_groups(records)

    def merge(self, other: Self) -> None:
        self._sums += other._sums

    def result(self) -> dict[str, float]:
        self.finish_groups()
        weighted_sum, weight = self._sums.tolist()
        return dict.fromkeys(self.reports, weighted_sum / weight) if weight else {}
