"""Assigns rows to the training, validation and test parts of a split."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from features.runtime.compiled import compiled
from features.zch.layout import U64, mix
from trainer.config.segments import Split, SplitPart
from trainer.config.stored_columns import NO_GROUP, group_keys
from trainer.data.read_plan import times_and_row_ids

EVENT = np.dtype([("key", np.int64), ("time", np.int64), ("row_id", np.int64)])


def uniform_by_row_id(row_ids: np.ndarray, seed: int, purpose: int) -> np.ndarray:
    """Returns a number in [0, 1) for each row, which is the same whenever and wherever the row is read.

    Callers pass different numbers as `purpose` to get independent draws from one seed.
    """
    return _hash_to_uniform(np.array(row_ids), seed, purpose)


@compiled
def _hash_to_uniform(row_ids: np.ndarray, seed: int, purpose: int) -> np.ndarray:
    salt = mix(mix(U64(seed) + U64(0x9E3779B97F4A7C15)) + U64(purpose))
    draws = np.empty(len(row_ids))
    for row, row_id in enumerate(row_ids):
        draws[row] = (mix(mix(U64(row_id)) ^ salt) >> U64(11)) / 2.0**53
    return draws


class SplitAssignment:
    """Tells which part of a split each row is in.

    `events` gives the time, row id and key of all the split's rows. A random split does not read them.
    """

    def __init__(self, split: Split, events: Iterable[pa.Table]) -> None:
        self.split = split
        if split.by:
            self._test_ids, second_last_ids = _last_two_row_ids(events, split.by)
            self._validation_ids = second_last_ids if split.validation else second_last_ids[:0]

    def mask(self, part: SplitPart, row_ids: np.ndarray) -> np.ndarray:
        """Returns whether each row is in this part."""
        if self.split.by:
            test, validation = _is_in(row_ids, self._test_ids), _is_in(row_ids, self._validation_ids)
        else:
            draws = uniform_by_row_id(row_ids, self.split.seed, purpose=0)
            test = draws < self.split.test
            validation = ~test & (draws < self.split.test + self.split.validation)
        return {"test": test, "validation": validation, "train": ~(test | validation)}[part]


def _is_in(row_ids: np.ndarray, sorted_ids: np.ndarray) -> np.ndarray:
    return np.searchsorted(sorted_ids, row_ids, "right") > np.searchsorted(sorted_ids, row_ids)


def _last_two_row_ids(tables: Iterable[pa.Table], key_column: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted ids of the keys' last rows, and of their second last. A key's first row is in neither."""
    chunks, unmerged_rows = [np.empty(0, EVENT)], 0
    for table in tables:
        events = np.empty(len(table), EVENT)
        events["key"] = group_keys(table, key_column)
        events["time"], events["row_id"] = times_and_row_ids(table)
        chunks.append(events[events["key"] != NO_GROUP])
        unmerged_rows += len(table)
        if unmerged_rows > max(2**20, len(chunks[0])):  # so memory follows the number of keys, not of rows
            merged, _ = _last_three_events(chunks)
            chunks, unmerged_rows = [merged], 0
    events, later_count = _last_three_events(chunks)
    has_earlier = np.append(False, events["key"][1:] == events["key"][:-1])[: len(events)]
    last, second_last = (np.sort(events["row_id"][has_earlier & (later_count == count)]) for count in (0, 1))
    return last, second_last


def _last_three_events(chunks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each key's last three events in order, and how many of the key's events come after each."""
    events = np.concatenate(chunks)
    events = events[np.lexsort((events["row_id"], events["time"], events["key"]))]
    keys = np.ascontiguousarray(events["key"])
    later_count = np.searchsorted(keys, keys, "right") - 1 - np.arange(len(keys))
    return events[later_count < 3], later_count[later_count < 3]
