"""Applies `unique:` in the stream, by remembering the hashed ids of the last two days' events."""

import numpy as np
import pyarrow as pa

from features.columns.hashing import NO_KEY
from features.columns.times import HOUR
from features.engine.point_in_time import sort_events
from features.zch.counts import find_in_sorted
from trainer.stream.featurizing.point_in_time import should_merge

RETENTION = 48 * HOUR
"""How long an event's id is remembered, in microseconds of event time."""


class SeenEventIds:
    """The `key` and `time` of past events, in two sorted tables.

    New events go to the small table `recent`, so that the large one, `merged`, is not sorted for every chunk.
    """

    def __init__(self, saved_events: pa.Table | None) -> None:
        empty = pa.table(dict.fromkeys(("key", "time"), pa.array([], pa.int64())))
        self.merged = empty if saved_events is None else sort_events(saved_events)
        self.recent = empty

    @property
    def events(self) -> pa.Table:
        """All remembered events, as a checkpoint stores them."""
        return pa.concat_tables([self.merged, self.recent])

    def add(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Remembers the events, and returns a mask of those that are no duplicates. One without an id never is."""
        is_new = np.zeros(len(keys), bool)
        is_new[np.unique(keys, return_index=True)[1]] = True
        for seen in (self.merged, self.recent):
            is_new &= find_in_sorted(keys, seen["key"].to_numpy()) < 0
        new_events = pa.table({"key": keys[is_new], "time": times[is_new]})
        self.recent = sort_events(pa.concat_tables([self.recent, new_events]))
        if should_merge(self.recent, self.merged):
            events, oldest_time = self.events, np.median(self.recent["time"].to_numpy()) - RETENTION
            self.merged = sort_events(events.filter(events["time"].to_numpy() >= oldest_time))
            self.recent = events[:0]
        return is_new | (keys == NO_KEY)
