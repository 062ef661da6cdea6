"""Batches for a next-item model: runs of one key's rows, each of which is learnt in one pass over its events."""

from collections.abc import Generator, Sequence

import numpy as np
import pyarrow as pa

from features.columns.ragged import concat_ranges, lengths_to_offsets
from features.runtime.compiled import compiled
from trainer.batch.columns import KeyMaps
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.timelines.stored_logs import timeline_clock
from trainer.config.segments import ReadOrder, Segment
from trainer.data.rows import Rows, StoredRows

RUN = "__run"


class Runs:
    """It holds all of the segments' rows. A position counts rows, in the epoch's order of runs."""

    def __init__(self, stored: StoredRows, segments: Sequence[Segment], others: Sequence[str], maps: KeyMaps) -> None:
        self.first_day, self.edges = segments[0].day, np.zeros(1, np.int64)
        if not (parts := list(stored.batches(segments, others, maps, max(1, stored.span(segments))))):
            return
        rows, (timeline,) = Rows.joined(parts), stored.features.timelines.values()
        self.examples, self.others = rows.packed.unpack(), rows.others.combine_chunks()
        self.form = rows.packed.weights is not None, rows.packed.steps is not None
        spans, keys = self.examples.timelines[timeline.name], rows.others[timeline.columns[0]].fill_null(-1).to_numpy()
        self.order = np.lexsort((spans.row_times, spans.stops, keys))
        own, length = spans[self.order], timeline_clock(stored.features, timeline).length
        self.edges = _edges(keys[self.order], own.starts, own.stops, own.row_times, spans.log.times, length + 1)
        self.ended = own.row_times[self.edges[1:] - 1]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def batches(self, size: int, order: ReadOrder, epoch: int, position: int) -> Generator[Rows, None, None]:
        """Of `size` runs, shuffled or as they ended."""
        if not len(self):
            return
        rng = np.random.default_rng([order.seed, self.first_day.toordinal(), epoch])
        runs = rng.permutation(len(self)) if order.shuffled else np.argsort(self.ended, kind="stable")
        counts = np.diff(self.edges)[runs]
        positions = lengths_to_offsets(counts)
        for first in range(int(positions.searchsorted(position)), len(runs), size):
            own, stop = slice(first, first + size), int(positions[min(first + size, len(runs))])
            rows = self.order[concat_ranges(self.edges[runs[own]], counts[own])]
            owners = pa.array(np.repeat(np.arange(len(counts[own])), counts[own]))
            yield Rows(
                PackedBatch.pack(self.examples.take(rows), *self.form),
                self.others.take(rows).append_column(RUN, owners),
                stop,
            )


@compiled
def _edges(
    keys: np.ndarray, starts: np.ndarray, stops: np.ndarray, now: np.ndarray, times: np.ndarray, most: int
) -> np.ndarray:
    """A run's events are those of its last row. It takes in an earlier row if it has that row's last event, and the
    next one is of the row's own time, since that is when the model is asked for it."""
    begins, last = np.zeros(len(keys) + 1, np.bool_), len(keys) - 1
    begins[0] = begins[-1] = True
    for row in range(len(keys) - 2, -1, -1):
        inside = keys[row] == keys[last] and (stops[row] > starts[last] or starts[row] == starts[last])
        if not (inside and last - row < most and (stops[row] == stops[last] or times[stops[row]] == now[row])):
            begins[row + 1], last = True, row
    return np.flatnonzero(begins)
