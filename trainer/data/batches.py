"""Cuts the rows of an epoch's pools into batches, by their number of rows and of ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from features.columns.ragged import lengths_to_offsets
from trainer.batch.packed_batch import PackedBatch
from trainer.data.pool import RowPool
from trainer.data.read_plan import Window, concatenate


@dataclass(frozen=True)
class RowBatch:
    """A global batch as the reader gives it. Each rank takes its slice."""

    packed: PackedBatch
    extras: pa.Table
    """The columns that were asked for beside the features, such as labels."""
    position: int
    """Where in the epoch reading resumes after this batch."""

    def __len__(self) -> int:
        return len(self.packed)

    @classmethod
    def concat(cls, parts: Sequence["RowBatch"]) -> "RowBatch":
        """Joins consecutive batches into one."""
        if len(parts) == 1:
            return parts[0]
        packed = PackedBatch.concat([part.packed for part in parts])
        return cls(packed, concatenate([part.extras for part in parts]), parts[-1].position)


def cut_into_batches(
    windows: Sequence[Window], pools: Iterator[RowPool], max_rows: int, max_ids: int | None, position: int
) -> Iterator[RowBatch]:
    """Yields the batches from `position` on, given each window's pool. A batch may span several pools.

    A batch takes at least one row, and then more until it has `max_rows` or would pass `max_ids`. So its start decides
    its end, and a job that resumes gets the same batches.
    """
    parts: list[RowBatch] = []  # of the batch that is not full yet
    for window, pool in zip(windows, pools, strict=True):
        start = min(max(0, position - window.start), len(pool))
        carried_rows = sum(map(len, parts))
        if max_ids:
            id_counts = np.concatenate([*(part.packed.lengths.sum(0) for part in parts), pool.id_counts()[start:]])
            ends = _batch_ends(id_counts, max_rows, max_ids)
        else:
            ends = list(range(max_rows, carried_rows + len(pool) - start + 1, max_rows))
        stops = [start + end - carried_rows for end in ends]
        for stop in stops:
            if stop > start:
                parts.append(_take(window, pool, start, stop))
            yield RowBatch.concat(parts)
            parts, start = [], stop
            pool.on_rows_taken(stop)
        if start < len(pool):
            parts.append(_take(window, pool, start, len(pool)))
        pool.release()
    if parts:
        yield RowBatch.concat(parts)


def _take(window: Window, pool: RowPool, start: int, stop: int) -> RowBatch:
    return RowBatch(pool.take(slice(start, stop)), pool.extras[start:stop], window.start + stop)


def _batch_ends(id_counts: np.ndarray, max_rows: int, max_ids: int) -> list[int]:
    """Returns where each batch of these rows ends, except the last, which the next pool's rows may join."""
    ids_before = lengths_to_offsets(id_counts)
    ends: list[int] = []
    start = 0
    while True:
        stop_by_ids = int(np.searchsorted(ids_before, ids_before[start] + max_ids, "right")) - 1
        start = min(start + max_rows, max(stop_by_ids, start + 1))
        if start >= len(id_counts):
            return ends
        ends.append(start)
