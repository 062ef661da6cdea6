"""Trains the out-of-vocabulary (OOV) row that ends each bucket of a ZCH table.

In scoring, that row stands for every id without a trained row. The first event of each id is just such a case, so the
OOV row is trained on those, as well as on the ids that have no row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from features.runtime.compiled import compiled
from trainer.batch.bags import Bags
from trainer.batch.packed_batch import PackedBatch
from trainer.embeddings.table import EmbeddingTable

_NO_MARKS = np.empty(0, bool)


@dataclass(frozen=True)
class FeatureMarks:
    """The marks (see `EmbeddingTable.marks`) that decide which of a feature's events are an id's first."""

    index_of_id: np.ndarray
    """For each of the batch's ids, where its marks are in the two arrays."""
    met: np.ndarray
    updated: np.ndarray


def with_oov_training(batch: PackedBatch, tables: Sequence[EmbeddingTable]) -> PackedBatch:
    """Does `add_oov_rows` for a global batch, with the marks of the tables themselves."""
    if not any(table.map for table in tables):
        return batch
    marks = []
    for table in tables:
        updated = table.marks.get("updated", _NO_MARKS)
        marks.append(FeatureMarks(batch.ids, table.marks.get("met", updated), updated))
    return add_oov_rows(batch, tables, marks)


def add_oov_rows(batch: PackedBatch, tables: Sequence[EmbeddingTable], marks: Sequence[FeatureMarks]) -> PackedBatch:
    """Returns the batch with the OOV row added beside each id's first event, and marks its ids as trained.

    In later epochs the id's own row has seen that event already, so the OOV row replaces it. `tables` and `marks` have
    an entry for each of the batch's features.
    """
    ids, offsets = np.empty(2 * len(batch.ids), np.int64), np.zeros(len(batch.offsets), np.int64)
    needs_origins = batch.weights is not None or batch.steps is not None
    origins = np.empty(len(ids) if needs_origins else 0, np.int64)
    count = 0
    for feature, (table, feature_marks) in enumerate(zip(tables, marks, strict=True)):
        bags = slice(feature * len(batch), (feature + 1) * len(batch) + 1)
        bucket_rows = table.map.layout.bucket_rows if table.map else 0
        mark_arrays = feature_marks.index_of_id, feature_marks.met, feature_marks.updated
        count = _add_oov_rows(batch.ids, batch.offsets[bags], *mark_arrays, bucket_rows, ids, offsets[bags], origins)
    weights = None if batch.weights is None else batch.weights[origins[:count]]
    steps = None if batch.steps is None else batch.steps[origins[:count]]
    return replace(batch, ids=ids[:count], offsets=offsets, weights=weights, steps=steps)


def with_untrained_as_oov(bags: Bags, table: EmbeddingTable) -> Bags:
    """Returns the bags with the OOV row in place of each id that has not been trained yet, as in scoring."""
    if not table.map:
        return bags
    oov_rows = table.map.layout.unknown_rows(bags.ids // table.map.layout.bucket_rows)
    return replace(bags, ids=np.where(table.marks["updated"][bags.ids], bags.ids, oov_rows))


@compiled
def _add_oov_rows(
    ids: np.ndarray,
    offsets: np.ndarray,
    index_of_id: np.ndarray,
    met: np.ndarray,
    updated: np.ndarray,
    bucket_rows: int,
    out_ids: np.ndarray,
    out_offsets: np.ndarray,
    origins: np.ndarray,
) -> int:
    """Appends one feature's bags to `out_ids` and `out_offsets`, and returns how many ids `out_ids` then has.

    Unless `origins` is empty, it gets the position in `ids` that each came from. `bucket_rows` is 0 without ZCH.
    """
    count = out_offsets[0]
    for bag in range(len(offsets) - 1):
        for position in range(offsets[bag], offsets[bag + 1]):
            row, index, start, keeps_row = ids[position], index_of_id[position], count, True
            if bucket_rows and not (met[index] and updated[index]):
                oov_row = (row // bucket_rows + 1) * bucket_rows - 1
                if row != oov_row and not met[index]:
                    out_ids[count], keeps_row = oov_row, not updated[index]
                    count += 1
                met[index] = updated[index] = True
            if keeps_row:
                out_ids[count] = row
                count += 1
            if len(origins):
                origins[start:count] = position
        out_offsets[bag + 1] = count
    return int(count)
