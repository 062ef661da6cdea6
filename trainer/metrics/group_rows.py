"""Collects scored rows, and returns the rows of each group together, however many batches a group spans."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from features.columns.arrays import split_by_group

RECORD = np.dtype([("group", np.int64), ("target", np.float64), ("score", np.float32)])
MAX_ROWS_IN_MEMORY = 2**22
SPILL_FILES = 256
"""How many files the rows are divided among, by group, when they do not fit in memory."""


def to_records(groups: np.ndarray | int, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns an array of `RECORD`, without the rows that lack a group or a target."""
    records = np.empty(len(scores), RECORD)
    records["group"], records["target"], records["score"] = groups, targets, scores
    return records[(records["group"] >= 0) & ~np.isnan(records["target"])]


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

    def partitions(self) -> Iterator[np.ndarray]:
        """Yields all records, in unsorted arrays that each hold whole groups. It can be called only once."""
        if not self._folder:
            yield np.concatenate(self._batches)
            return
        with self._folder:
            for file in sorted(self._spill().iterdir()):
                yield np.fromfile(file, RECORD)

    def _spill(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="recmill-groups-")
        records = np.concatenate(self._batches)
        self._batches, self._row_count = [np.empty(0, RECORD)], 0
        for number, partition in split_by_group(records, records["group"] % SPILL_FILES):
            with open(Path(self._folder.name, str(number)), "ab") as file:
                partition.tofile(file)
        return Path(self._folder.name)
