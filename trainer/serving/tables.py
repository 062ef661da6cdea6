"""Embedding tables for scoring, in plain torch. This is the reference for the sharded ones."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from features.columns.ragged import lengths_to_offsets
from features.zch.counts import find_in_sorted
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps
from trainer.serving.deltas import DeltaRows
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export


class Tables(Protocol):
    maps: KeyMaps

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        """Each feature's sums [its bags, dim], one after another. Features need not have as many bags as each other."""
        ...

    def steps(self, name: str, bags: Bags) -> Tensor:
        """The vector of each id of a sequence feature, in order: [ids, dim]."""
        ...


class ChangingTables(Tables, Protocol):
    def put(self, table: str, rows: DeltaRows) -> None:
        """In place, so nothing may be scoring meanwhile."""


def summed(vectors: Tensor, places: np.ndarray, bags: Sequence[Bags]) -> Tensor:
    """Pools bags whose ids, one after another, have their vectors at `places`."""
    starts = accumulate((len(own.ids) for own in bags), initial=0)
    offsets = np.concatenate([own.offsets[:-1] + start for own, start in zip(bags, starts, strict=False)])
    weights = None
    if any(own.weights is not None for own in bags):
        each = [np.ones(len(own.ids), np.float32) if own.weights is None else own.weights for own in bags]
        weights = torch.from_numpy(np.concatenate(each)).to(vectors.device)
    ids, bounds = (torch.from_numpy(own).to(vectors.device) for own in (places, offsets))
    return torch.nn.functional.embedding_bag(ids, vectors, bounds, mode="sum", per_sample_weights=weights)


class WholeTables:
    """All tables in one array, so that one call pools every feature. Rows stay as small as they are stored.

    A sparse table has a row of zeros, which stands for all that it lacks, and then those that it has.
    """

    def __init__(self, export: Export, form: RowFormat) -> None:
        features, heights, sparse = export.features, export.features.table_heights(), export.record.sparse
        counts = [sparse[table] + 1 if table in sparse else height for table, height in heights.items()]
        starts = dict(zip(heights, lengths_to_offsets(np.array(counts)).tolist(), strict=False))
        self._form, self._rows = form, np.zeros((sum(counts), form.bytes), np.uint8)
        self._starts = {name: starts[table] for table, names in features.tables.items() for name in names}
        self._stored: dict[str, np.ndarray] = {}
        maps = {table: np.empty(heights[table], np.int64) for table in features.zch_tables()}
        for table, height in heights.items():
            first, stored = starts[table] + (table in sparse), []
            for span, places, rows, keys in export.pieces(table, 0, height):
                self._rows[first : first + len(rows)], first = rows, first + len(rows)
                stored += [] if places is None else [places + span.start]
                if keys is not None:
                    maps[table][span.start : span.stop] = keys
            self._stored |= dict.fromkeys(features.tables[table], np.concatenate(stored)) if stored else {}
        self._firsts, self._owners = starts, maps
        self.maps: KeyMaps = maps

    def put(self, table: str, rows: DeltaRows) -> None:
        self._rows[self._firsts[table] + rows.places] = rows.content
        if rows.keys is not None:
            self._owners[table][rows.places] = rows.keys

    def _places(self, name: str, ids: np.ndarray) -> np.ndarray:
        return (find_in_sorted(ids, self._stored[name]) + 1 if name in self._stored else ids) + self._starts[name]

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        places = np.concatenate([self._places(name, own.ids) for name, own in bags.items()])
        rows = self._rows
        if self._form.precision != "fp32":
            distinct, places = np.unique(places, return_inverse=True)
            rows = rows[distinct]
        return summed(torch.from_numpy(self._form.decode(rows)), places, list(bags.values()))

    def steps(self, name: str, bags: Bags) -> Tensor:
        return torch.from_numpy(self._form.decode(self._rows[self._places(name, bags.ids)]))
