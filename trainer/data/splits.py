"""Which rows are in each part of a split."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from features.runtime.compiled import compiled
from features.zch.layout import U64, mix
from trainer.config.segments import Split, SplitPart
from trainer.config.stored_columns import NO_GROUP, group_keys
from trainer.data.plan import places

EVENT = np.dtype([("key", np.int64), ("time", np.int64), ("row", np.int64)])


def draws(row_ids: np.ndarray, seed: int, purpose: int) -> np.ndarray:
    """A number from 0 to 1 for each row, which is the same whenever and wherever it is read."""
    return _draws(np.array(row_ids), seed, purpose)


@compiled
def _draws(row_ids: np.ndarray, seed: int, purpose: int) -> np.ndarray:
    salt, found = mix(mix(U64(seed) + U64(0x9E3779B97F4A7C15)) + U64(purpose)), np.empty(len(row_ids))
    for i, row in enumerate(row_ids):
        found[i] = (mix(mix(U64(row)) ^ salt) >> U64(11)) / 2.0**53
    return found


class Dealer:
    """`events` gives the time, row id and key of all the split's rows. A random split does not look at them."""

    def __init__(self, split: Split, events: Iterable[pa.Table]) -> None:
        self.split = split
        if split.by:
            self.test, self.validation = _last_events(events, split.by, bool(split.validation))

    def holds(self, part: SplitPart, row_ids: np.ndarray) -> np.ndarray:
        if self.split.by:
            test, validation = _among(row_ids, self.test), _among(row_ids, self.validation)
        else:
            drawn = draws(row_ids, self.split.seed, 0)
            test = drawn < self.split.test
            validation = ~test & (drawn < self.split.test + self.split.validation)
        return {"test": test, "validation": validation, "train": ~(test | validation)}[part]


def _among(row_ids: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, row_ids, "right") > np.searchsorted(ordered, row_ids)


def _last_events(tables: Iterable[pa.Table], by: str, validating: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids of each key's last row, and of the one before. A key's first row is always left to train on."""
    held, unmerged = [np.empty(0, EVENT)], 0
    for table in tables:
        events = np.empty(len(table), EVENT)
        events["key"], (events["time"], events["row"]) = group_keys(table, by), places(table)
        held.append(events[events["key"] != NO_GROUP])
        unmerged += len(table)
        if unmerged > max(2**20, len(held[0])):
            held, unmerged = [_last_three(held)[0]], 0
    events, later = _last_three(held)
    has_earlier = np.append(False, events["key"][1:] == events["key"][:-1])[: len(events)]
    test, validation = (np.sort(events["row"][has_earlier & (later == count)]) for count in (0, 1))
    return test, validation if validating else validation[:0]


def _last_three(held: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Of each key, in order, with how many of its events come after each."""
    events = np.concatenate(held)
    events = events[np.lexsort((events["row"], events["time"], events["key"]))]
    keys = np.ascontiguousarray(events["key"])
    later = np.searchsorted(keys, keys, "right") - 1 - np.arange(len(keys))
    return events[later < 3], later[later < 3]
