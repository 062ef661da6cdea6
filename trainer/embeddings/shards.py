"""A block of a table's rows, and what can be done to it where it lies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from features.columns.arrays import split_by_group
from features.io.locations import Location
from features.runtime.sections import fingerprint
from features.zch.counts import find_in_sorted
from trainer.embeddings.blocks import Block

INITIAL_DEVIATION = 0.01
"""Larger first vectors are noise that one pass over the data does not wash out."""
ROWS_AT_A_TIME = 2**16
ROWS = "rows"
"""In a sparse piece, the places within its block of the rows that it has, in order."""
MARKS = ("updated", "known", "met")
"""What a checkpoint may hold for each row of a ZCH table, beside its key."""
Piece = tuple[Block, Callable[[], Mapping[str, Tensor]]]
RemoteWrite = Callable[[Location, str], Callable[[], None]]
"""Has another process start to write a tensor file, given its folder and name. Returns a function that waits for it."""


@dataclass(frozen=True)
class Noise:
    """A table's first vectors: seeded by the occasion and the run of rows, so the same day by day and on any ranks."""

    seed: int
    table: str
    whole: Block
    occasion: str = ""

    def on(self, occasion: str) -> "Noise":
        return replace(self, occasion=occasion)

    def key(self, run: int = 0) -> int:
        return int(fingerprint([self.seed, self.table, f"{self.occasion}{run or ''}"]), 16)

    def of_run(self, run: int, rows: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.key(run))
        return torch.randn(rows, self.whole.columns, generator=generator).mul_(INITIAL_DEVIATION)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """By their extremes, which takes no memory."""
    return all(end.isfinite() for own in tensors if own.numel() for end in own.aminmax())


class ServedShard(Protocol):
    """A `Shard` on a server."""

    @property
    def block(self) -> Block: ...

    def start(self, noise: Noise) -> None: ...

    def start_afresh(self, rows: np.ndarray, noise: Noise) -> None: ...

    def touch(self, rows: np.ndarray) -> None: ...

    def take(self, rows: np.ndarray) -> dict[str, Tensor]: ...

    def put(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None: ...

    def fill(self, pieces: Iterable[Piece], sources: np.ndarray | None) -> None: ...

    def saver(self, block: Block, more: Mapping[str, Tensor]) -> RemoteWrite: ...

    def is_finite(self) -> bool: ...


class Shard:
    """Rows are numbered as in the whole table."""

    def __init__(self, block: Block, tensors: dict[str, Tensor]) -> None:
        self.block, self.tensors = block, tensors
        """Its `weight`, and the optimizer's state, which has a number for each value or for each row."""

    def start(self, noise: Noise) -> None:
        """Gives every row its first vector."""
        for block in noise.whole.cut(2**22):
            if block.overlap(self.block):
                self.start_afresh(np.arange(block.row, block.row + block.rows), noise)

    def start_afresh(self, rows: np.ndarray, noise: Noise) -> None:
        """`rows` has those of other shards too, as a row's vector depends on its place among those of its run."""
        columns = self.block.within(noise.whole)[1]
        for run, own in split_by_group(rows, rows // ROWS_AT_A_TIME):
            if (held := self.block.holds(own)).any():
                self.put(own[held], {"weight": noise.of_run(run, len(own))[held][:, columns]})

    def touch(self, rows: np.ndarray) -> None:
        """In memory, every row has started."""

    def take(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {name: tensor[self._local(rows)] for name, tensor in self.tensors.items()}

    def put(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        """What is not given becomes 0."""
        for name, tensor in self.tensors.items():
            tensor[self._local(rows)] = values[name].to(tensor) if name in values else 0

    def fill(self, pieces: Iterable[Piece], sources: np.ndarray | None) -> None:
        """From a checkpoint, however that was cut. `sources` has the saved row for each of the shard's, or -1."""
        self._clear()
        for block, read in pieces:
            rows = block if sources is None else self.block
            if not (both := self.block.overlap(Block(rows.row, rows.rows, block.column, block.columns))):
                continue
            ours, theirs = self._paired(both, block, saved := read(), sources)
            self._admit(ours)
            our_columns, their_columns = both.within(self.block)[1], both.within(block)[1]
            for name in self.tensors.keys() & saved.keys():
                tensor = self.tensors[name]
                if tensor.dim() == 2:
                    tensor[ours, our_columns] = saved[name][theirs, their_columns].to(tensor)
                else:  # a mean over the row's columns
                    tensor[ours] += saved[name][theirs].to(tensor) * (both.columns / self.block.columns)

    def piece(self, block: Block) -> dict[str, Tensor]:
        return {name: own[block.within(self.block)[0]] for name, own in self.tensors.items()}

    def is_finite(self) -> bool:
        return all_finite(self.tensors.values())

    def _local(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows - self.block.row)

    def _clear(self) -> None:
        for tensor in (own for own in self.tensors.values() if own.dim() == 1):
            tensor.zero_()

    def _admit(self, rows: slice | Tensor) -> None:
        """Before a checkpoint's values go into these."""

    def _paired(
        self, both: Block, block: Block, saved: Mapping[str, Tensor], sources: np.ndarray | None
    ) -> tuple[slice | Tensor, slice | Tensor]:
        """The shard's rows that a piece has values for, and where it has them."""
        if sources is not None:
            ours = np.flatnonzero(block.holds(sources))
            theirs = sources[ours] - block.row
            if ROWS in saved:
                theirs = find_in_sorted(theirs, saved[ROWS].numpy())
                ours, theirs = ours[theirs >= 0], theirs[theirs >= 0]
        elif ROWS in saved:
            theirs = np.flatnonzero(both.holds(rows := saved[ROWS].numpy() + block.row))
            ours = rows[theirs] - self.block.row
        else:
            return both.within(self.block)[0], both.within(block)[0]
        return torch.from_numpy(ours), torch.from_numpy(theirs)


AnyShard = Shard | ServedShard
