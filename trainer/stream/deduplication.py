"""`unique:` in the stream: the ids of the last two days' events."""

import numpy as np
import pyarrow as pa

from features.columns.hashing import NO_KEY
from features.columns.times import HOUR
from features.engine.point_in_time import sort_events
from features.zch.counts import find_in_sorted
from trainer.stream.point_in_time import FOLD_EVENTS

KEPT = 48 * HOUR


class SeenEventIds:
    """Both tables have `key` and `time`, in order. The small one saves sorting the large one for every chunk."""

    def __init__(self, events: pa.Table | None) -> None:
        none = pa.table(dict.fromkeys(("key", "time"), pa.array([], pa.int64())))
        self.settled, self.recent = none if events is None else sort_events(events), none

    @property
    def events(self) -> pa.Table:
        return pa.concat_tables([self.settled, self.recent])

    def first(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Which of these have not been delivered before. From now on they have."""
        new = np.zeros(len(keys), bool)
        new[np.unique(keys, return_index=True)[1]] = True
        for own in (self.settled, self.recent):
            new &= find_in_sorted(keys, own["key"].to_numpy()) < 0
        self.recent = sort_events(pa.concat_tables([self.recent, pa.table({"key": keys[new], "time": times[new]})]))
        if len(self.recent) > max(FOLD_EVENTS, len(self.settled) // 16):
            events, oldest = self.events, np.median(self.recent["time"].to_numpy()) - KEPT
            self.settled, self.recent = sort_events(events.filter(events["time"].to_numpy() >= oldest)), events[:0]
        return new | (keys == NO_KEY)
