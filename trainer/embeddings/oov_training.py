"""How the unknown rows of ZCH tables learn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from features.runtime.compiled import compiled
from trainer.batch.bags import Bags
from trainer.batch.packed_batch import PackedBatch
from trainer.embeddings.table import Table

_NO_MARKS = np.empty(0, bool)


def taught(batch: PackedBatch, tables: Sequence[Table]) -> PackedBatch:
    """A training batch, in which an id met for the first time also teaches its bucket's unknown row.

    That row stands for every newcomer in scoring, and the first events of ids are just such cases. In later epochs,
    when the id's own row knows that event already, the unknown row stands in alone. `tables` has each field's.
    """
    if not any(table.map for table in tables):
        return batch
    ids, offsets, count = np.empty(2 * len(batch.ids), np.int64), np.zeros(len(batch.offsets), np.int64), 0
    origins = np.empty(0 if batch.weights is None and batch.steps is None else len(ids), np.int64)
    for field, table in enumerate(tables):
        own, updated = slice(field * len(batch), (field + 1) * len(batch) + 1), table.marks.get("updated", _NO_MARKS)
        marks = table.marks.get("met", updated), updated, table.map.layout.bucket_rows if table.map else 0
        count = _with_unknown_rows(batch.ids, batch.offsets[own], *marks, ids, offsets[own], origins)
    weights, steps = (None if own is None else own[origins[:count]] for own in (batch.weights, batch.steps))
    return replace(batch, ids=ids[:count], offsets=offsets, weights=weights, steps=steps)


def as_known(bags: Bags, table: Table) -> Bags:
    """An id that no event has taught yet is unknown, just as it would be in scoring."""
    if not table.map:
        return bags
    unknown = table.map.layout.unknown_rows(bags.ids // table.map.layout.bucket_rows)
    return replace(bags, ids=np.where(table.marks["updated"][bags.ids], bags.ids, unknown))


@compiled
def _with_unknown_rows(
    rows: np.ndarray,
    offsets: np.ndarray,
    met: np.ndarray,
    updated: np.ndarray,
    bucket_rows: int,
    ids: np.ndarray,
    bounds: np.ndarray,
    origins: np.ndarray,
) -> int:
    """Adds a field's bags to `ids` and `bounds`, and to any `origins` the place of the id that each stands for."""
    count = bounds[0]
    for bag in range(len(offsets) - 1):
        for place in range(offsets[bag], offsets[bag + 1]):
            row, first, own_too = rows[place], count, True
            if bucket_rows and not (met[row] and updated[row]):
                unknown = (row // bucket_rows + 1) * bucket_rows - 1
                if row != unknown and not met[row]:
                    ids[count], own_too = unknown, not updated[row]
                    count += 1
                met[row] = updated[row] = True
            if own_too:
                ids[count] = row
                count += 1
            if len(origins):
                origins[first:count] = place
        bounds[bag + 1] = count
    return int(count)
