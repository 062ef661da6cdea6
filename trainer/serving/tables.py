"""Embedding tables for scoring, in plain torch. This is the reference for the sharded ones."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from features.ragged import offsets_of
from trainer.examples import Bags, Maps
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export


class Tables(Protocol):
    maps: Maps

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        """Each feature's sums [its bags, dim], one after another. Features need not have as many bags as each other."""
        ...

    def steps(self, name: str, bags: Bags) -> Tensor:
        """The vector of each id of a sequence feature, in order: [ids, dim]."""
        ...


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
    """All tables in one array, so that one call pools every feature. Rows stay as small as they are stored."""

    def __init__(self, export: Export, form: RowFormat) -> None:
        features, heights = export.features, export.features.heights()
        starts = dict(zip(heights, offsets_of(np.array(list(heights.values()))).tolist(), strict=False))
        self._form, self._rows = form, np.empty((sum(heights.values()), form.bytes), np.uint8)
        self._starts = {name: starts[table] for table, names in features.tables.items() for name in names}
        maps = {table: np.empty(heights[table], np.int64) for table in features.zch_tables()}
        for table, height in heights.items():
            for first, rows, keys in export.rows(table, 0, height):
                self._rows[starts[table] + first :][: len(rows)] = rows
                if keys is not None:
                    maps[table][first : first + len(rows)] = keys
        self.maps: Maps = maps

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        places = np.concatenate([own.ids + self._starts[name] for name, own in bags.items()])
        rows = self._rows
        if self._form.precision != "fp32":
            distinct, places = np.unique(places, return_inverse=True)
            rows = rows[distinct]
        return summed(torch.from_numpy(self._form.decode(rows)), places, list(bags.values()))

    def steps(self, name: str, bags: Bags) -> Tensor:
        return torch.from_numpy(self._form.decode(self._rows[bags.ids + self._starts[name]]))
