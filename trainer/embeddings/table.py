"""An embedding table's rows, and for a ZCH table who owns them. Vectors follow keys from map to map.

Every rank has the whole map, and only its own shards of the vectors. No value depends on how the table is sharded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import numpy as np
import torch

from features.zch.counts import find_in_sorted
from features.zch.layout import EMPTY, RESERVED, Layout
from trainer.embeddings.blocks import Block
from trainer.embeddings.preloaded import Preloaded
from trainer.embeddings.shards import ROWS_AT_A_TIME, AnyShard, Noise, Piece


@dataclass(frozen=True)
class RowMap:
    layout: Layout
    owners: np.ndarray
    fingerprint: str


class Table:
    """`exchange` gives every rank's value, for a table whose rows are spread over shards."""

    def __init__(
        self,
        name: str,
        whole: Block,
        shards: Sequence[AnyShard],
        seed: int,
        layout: Layout | None,
        exchange: Callable[[Any], list[Any]] | None = None,
        preloaded: Preloaded | None = None,
    ) -> None:
        self.name, self.whole, self.shards, self.noise = name, whole, shards, Noise(seed, name, whole)
        self.exchange, self.preloaded = exchange, preloaded
        self.map = RowMap(layout, layout.empty(), "") if layout else None
        self.marks = {"updated": np.zeros(layout.rows, bool)} if layout else {}
        """For each row of a ZCH table, whether it has been `updated` for its present owner. During several epochs also
        whether it had been before the first (`known`), and whether its id has been `met` since this one began."""
        for shard in shards:
            shard.start(self.noise)
        if preloaded and not layout:
            self._preload(preloaded.ids, preloaded.ids)

    def move_to(self, new: RowMap) -> None:
        """A key keeps its vector and optimizer state. A row with a new owner starts afresh."""
        if self.map and self.map.fingerprint != new.fingerprint:
            rows = np.flatnonzero((new.owners != EMPTY) & (new.owners != self.map.owners))
            sources = _sources(self.map, new, rows)
            self._copy(sources[sources >= 0], rows[sources >= 0])
            self._adopt(new, rows, sources, self.marks)

    def reassign(self, rows: np.ndarray, owners: np.ndarray, occasion: str) -> None:
        """Gives these rows to keys that had none, or to nobody. It changes the map in place, whatever its size."""
        assert self.map
        self.map.owners[rows], self.marks["updated"][rows], fresh = owners, False, rows[owners != EMPTY]
        self._adopt(RowMap(self.map.layout, self.map.owners, occasion), fresh, np.full(len(fresh), -1), {})

    def load(
        self, pieces: Sequence[Piece], saved: RowMap | None, marks: dict[str, np.ndarray], new: RowMap | None
    ) -> None:
        """Takes up a checkpoint's table, however that was cut. If it has another shape, its keys move to `new`."""
        if not (saved and new):
            self.map, self.marks = saved, marks
            for shard in self.shards:
                shard.fill(pieces, None)
            return
        rows, sources = np.flatnonzero(new.owners != EMPTY), np.full(self.whole.rows, -1)
        sources[rows] = _sources(saved, new, rows)
        for shard in self.shards:
            shard.fill(pieces, sources[shard.block.within(self.whole)[0]])
        self.marks = {name: np.zeros(self.whole.rows, bool) for name in marks}
        self._adopt(new, rows, sources[rows], marks)

    def _copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Everything is read before anything is written, as a row may be both."""
        writes = []
        for first in range(0, len(sources), ROWS_AT_A_TIME):
            old, new = (rows[first : first + ROWS_AT_A_TIME] for rows in (sources, targets))
            if not self.exchange:
                writes += [(shard, new, _on_host(shard.take(old))) for shard in self.shards]
                continue
            held = [(shard, shard.block.holds(old)) for shard in self.shards]
            ours = [(new[had], _on_host(shard.take(old[had]))) for shard, had in held]
            for (rows, values), shard in product(chain(*self.exchange(ours)), self.shards):
                if (gets := shard.block.holds(rows)).any():
                    writes.append((shard, rows[gets], {name: own[gets] for name, own in values.items()}))
        for shard, rows, values in writes:
            shard.put(rows, values)

    def _adopt(self, new: RowMap, rows: np.ndarray, sources: np.ndarray, marks: Mapping[str, np.ndarray]) -> None:
        for name, old in marks.items():
            self.marks[name][rows] = (sources >= 0) & old[sources]
        self.map, fresh = new, rows[sources < 0]
        for shard in self.shards:
            shard.start_afresh(fresh, self.noise.on(new.fingerprint))
        self._preload(fresh, new.owners[fresh])

    def _preload(self, rows: np.ndarray, ids: np.ndarray) -> None:
        if not self.preloaded:
            return
        places = find_in_sorted(ids, self.preloaded.ids)
        rows, vectors = rows[places >= 0], torch.from_numpy(self.preloaded.vectors[places[places >= 0]])
        vectors = torch.nn.functional.pad(vectors, (0, self.whole.columns - vectors.shape[1]))
        for marks in self.marks.values():
            marks[rows] = True
        for shard in self.shards:
            held = shard.block.holds(rows)
            shard.put(rows[held], {"weight": vectors[held][:, shard.block.within(self.whole)[1]]})

    def touch(self, rows: np.ndarray) -> None:
        """Gives their first vectors to those of them that wait for training to touch them."""
        for shard in self.shards:
            shard.touch(np.unique(rows[shard.block.holds(rows)]))

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if self.map and epochs > 1:
            known = self.marks["known"] if epoch and "known" in self.marks else self.marks["updated"].copy()
            self.marks |= {"known": known, "met": known.copy()}

    def end_epochs(self) -> None:
        self.marks = {name: own for name, own in self.marks.items() if name == "updated"}

    def scoring_map(self) -> np.ndarray:
        assert self.map
        return scoring_map(self.map.owners, self.marks["updated"])


def scoring_map(owners: np.ndarray, updated: np.ndarray) -> np.ndarray:
    """The map without the ids that were never trained: their vectors are noise, and the unknown row's is not."""
    return np.where(updated | (owners < 0), owners, EMPTY)


def _on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: own.cpu() for name, own in tensors.items()}


def _sources(old: RowMap, new: RowMap, rows: np.ndarray) -> np.ndarray:
    """For rows of the new map, the old row of their owner, or -1."""
    keys = new.owners[rows]
    # An unknown row follows its bucket; among more buckets than before, several start from the same one.
    sources = old.layout.unknown_rows(rows // new.layout.bucket_rows)
    sources[keys != RESERVED] = old.layout.find(old.owners, keys[keys != RESERVED])
    return sources
