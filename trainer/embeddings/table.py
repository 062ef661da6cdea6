"""An embedding table's rows, and for a ZCH table who owns them. Vectors follow keys from map to map.

Every rank has the whole map, and only its own shards of the vectors. No value depends on how the table is sharded.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from features.ragged import grouped
from features.settings import fingerprint
from features.zch.layout import EMPTY, RESERVED, Layout
from features.zch.tally import places_among
from trainer.embeddings.blocks import Block
from trainer.embeddings.preloaded import Preloaded

INITIAL_DEVIATION = 0.01
"""Larger first vectors are noise that one pass over the data does not wash out."""
ROWS_AT_A_TIME = 2**16
Piece = tuple[Block, Callable[[], Mapping[str, Tensor]]]


@dataclass(frozen=True)
class RowMap:
    layout: Layout
    owners: np.ndarray
    fingerprint: str


@dataclass(frozen=True)
class Shard:
    block: Block
    tensors: dict[str, Tensor]
    """Its `weight`, and the optimizer's state, which has a number for each value or for each row."""

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= self.block.row) & (rows < self.block.row + self.block.rows)

    def local(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows - self.block.row)


class Table:
    """`exchange` adds a tensor up over the ranks, for a table whose rows are spread over them."""

    def __init__(
        self,
        name: str,
        whole: Block,
        shards: list[Shard],
        seed: int,
        layout: Layout | None,
        exchange: Callable[[Tensor], Tensor] | None = None,
        preloaded: Preloaded | None = None,
    ) -> None:
        self.name, self.whole, self.shards, self.seed = name, whole, shards, seed
        self.exchange, self.preloaded = exchange, preloaded
        self.map = RowMap(layout, layout.empty(), "") if layout else None
        self.marks = {"updated": np.zeros(layout.rows, bool)} if layout else {}
        """For each row of a ZCH table, whether it has been `updated` for its present owner. During several epochs also
        whether it had been before the first (`known`), and whether its id has been `met` since this one began."""
        for block in whole.cut(2**22):
            rows = np.arange(block.row, block.row + block.rows)
            self._start_afresh(rows, None if layout else rows, "")

    def move_to(self, new: RowMap) -> None:
        """A key keeps its vector and optimizer state. A row with a new owner starts afresh."""
        if self.map and self.map.fingerprint != new.fingerprint:
            rows = np.flatnonzero((new.owners != EMPTY) & (new.owners != self.map.owners))
            sources = _sources(self.map, new, rows)
            self._copy(sources[sources >= 0], rows[sources >= 0])
            self._adopt(new, rows, sources, self.marks)

    def load(
        self, pieces: Iterable[Piece], saved: RowMap | None, marks: dict[str, np.ndarray], new: RowMap | None
    ) -> None:
        """Takes up a checkpoint's table, however that was cut. If it has another shape, its keys move to `new`."""
        if not (saved and new):
            self.map, self.marks = saved, marks
            self._fill(pieces, None)
            return
        rows, sources = np.flatnonzero(new.owners != EMPTY), np.full(self.whole.rows, -1)
        sources[rows] = _sources(saved, new, rows)
        self._fill(pieces, sources)
        self.marks = {name: np.zeros(self.whole.rows, bool) for name in marks}
        self._adopt(new, rows, sources[rows], marks)

    def _fill(self, pieces: Iterable[Piece], sources: np.ndarray | None) -> None:
        for shard in self.shards:
            for tensor in (own for own in shard.tensors.values() if own.dim() == 1):
                tensor.zero_()
        for block, read in pieces:
            saved: Mapping[str, Tensor] | None = None
            for shard in self.shards:
                rows = block if sources is None else shard.block
                if not (both := shard.block.overlap(Block(rows.row, rows.rows, block.column, block.columns))):
                    continue
                ours: slice | Tensor
                theirs: slice | Tensor
                (ours, our_columns), (theirs, their_columns) = both.within(shard.block), both.within(block)
                if sources is not None:
                    wanted = sources[both.row : both.row + both.rows] - block.row
                    inside = np.flatnonzero((wanted >= 0) & (wanted < block.rows))
                    ours, theirs = torch.from_numpy(inside), torch.from_numpy(wanted[inside])
                saved = saved or read()
                for name in shard.tensors.keys() & saved.keys():
                    tensor = shard.tensors[name]
                    if tensor.dim() == 2:
                        tensor[ours, our_columns] = saved[name][theirs, their_columns].to(tensor)
                    else:  # a mean over the row's columns
                        tensor[ours] += saved[name][theirs].to(tensor) * (both.columns / shard.block.columns)

    def _copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Everything is read before anything is written, as a row may be both."""
        writes = []
        for first in range(0, len(sources), ROWS_AT_A_TIME):
            old, new = (rows[first : first + ROWS_AT_A_TIME] for rows in (sources, targets))
            for shard in self.shards:
                had, gets = shard.holds(old), shard.holds(new)
                for tensor in shard.tensors.values():
                    values = torch.zeros(len(old), *tensor.shape[1:])
                    values[had] = tensor[shard.local(old[had])].to(values)
                    writes.append((tensor, shard.local(new[gets]), (self.exchange or torch.clone)(values)[gets]))
        for tensor, rows, values in writes:
            tensor[rows] = values.to(tensor)

    def _adopt(self, new: RowMap, rows: np.ndarray, sources: np.ndarray, marks: Mapping[str, np.ndarray]) -> None:
        for name, old in marks.items():
            self.marks[name][rows] = (sources >= 0) & old[sources]
        self.map, fresh = new, rows[sources < 0]
        self._start_afresh(fresh, new.owners[fresh], new.fingerprint)

    def _start_afresh(self, rows: np.ndarray, ids: np.ndarray | None, occasion: str) -> None:
        """Noise is seeded by the occasion and the run of rows, so it is the same day by day and on any ranks."""
        for run, members in grouped(np.arange(len(rows)), rows // ROWS_AT_A_TIME):
            own, vectors = rows[members], None
            if self.preloaded and ids is not None:
                places = places_among(ids[members], self.preloaded.ids)
                vectors = torch.from_numpy(self.preloaded.vectors[places[places >= 0]])
                for marks in self.marks.values():
                    marks[own[places >= 0]] = True
            if not (shards := [shard for shard in self.shards if shard.holds(own).any()]):
                continue
            seed = int(fingerprint([self.seed, self.name, f"{occasion}{run or ''}"]), 16)
            values = torch.randn(len(own), self.whole.columns, generator=torch.Generator().manual_seed(seed))
            values *= INITIAL_DEVIATION
            if vectors is not None:
                values[torch.from_numpy(places >= 0)] = torch.nn.functional.pad(
                    vectors, (0, self.whole.columns - vectors.shape[1])
                )
            for shard in shards:
                held, columns = shard.holds(own), shard.block.within(self.whole)[1]
                for name, tensor in shard.tensors.items():
                    tensor[shard.local(own[held])] = values[held][:, columns].to(tensor) if name == "weight" else 0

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


def _sources(old: RowMap, new: RowMap, rows: np.ndarray) -> np.ndarray:
    """For rows of the new map, the old row of their owner, or -1."""
    keys = new.owners[rows]
    # An unknown row follows its bucket; among more buckets than before, several start from the same one.
    sources = old.layout.unknown_rows(rows // new.layout.bucket_rows)
    sources[keys != RESERVED] = old.layout.find(old.owners, keys[keys != RESERVED])
    return sources
