"""Rows in sparse files. A row takes memory and disk only once training has touched it."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from features.runtime.compiled import compiled
from features.runtime.errors import RecmillError
from features.zch.layout import U64, mix
from trainer.embeddings.blocks import Block
from trainer.embeddings.shards import INITIAL_DEVIATION, ROWS, ROWS_AT_A_TIME, Noise, Shard, all_finite

SPARE_BYTES = 2**27
TOUCHED = "touched"


class TableFiles:
    """They have no names, so they go with their process, however it ends."""

    def __init__(self, folder: str) -> None:
        self.folder, self._files, self.row_cost = folder, list[tuple[int, mmap.mmap]](), 0

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = columns * dtype.itemsize
        try:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.truncate(rows * size)
                mapped = mmap.mmap(file.fileno(), rows * size)
                self._files.append((os.dup(file.fileno()), mapped))
        except OSError as error:
            raise RecmillError(
                f"train.table_files: cannot make a sparse file of {decimal(rows * size)} in {self.folder}: {error}"
            ) from None
        mapped.madvise(mmap.MADV_RANDOM)  # or each row would bring megabytes of its neighbours with it
        self.row_cost += size + 2 * mmap.PAGESIZE
        return torch.frombuffer(mapped, dtype=dtype)

    def require_room(self, rows: np.ndarray, row_bytes: int) -> None:
        """On a full disk, a write to a mapped file would kill the process with SIGBUS."""
        if len(rows):
            spread = (int(np.ptp(rows)) + 1) * row_bytes + self.row_cost
            disk = os.fstatvfs(self._files[0][0])
            if (free := disk.f_bavail * disk.f_frsize) < min(len(rows) * self.row_cost, spread) + SPARE_BYTES:
                raise RecmillError(
                    f"train.table_files: {self.folder} has only {decimal(free)} free, and the tables' files, which "
                    f"take {decimal(self.disk_bytes)}, must grow. The last checkpoint stands. Use a larger disk."
                )

    @property
    def disk_bytes(self) -> int:
        return sum(os.fstat(descriptor).st_blocks * 512 for descriptor, _ in self._files)

    def __del__(self) -> None:
        for descriptor, _ in self._files:
            os.close(descriptor)


class FileShard(Shard):
    """Of whole rows. What the files hold for a row that is not `touched` means nothing: it reads as zeros."""

    def __init__(self, block: Block, tensors: dict[str, Tensor], touched: np.ndarray, files: TableFiles) -> None:
        super().__init__(block, tensors)
        self.touched, self._files, self._key = touched, files, U64(0)
        self._row_bytes = sum(own[0].nbytes for own in tensors.values())

    def start(self, noise: Noise) -> None:
        self._key = U64(noise.key() % 2**64)

    def start_afresh(self, rows: np.ndarray, noise: Noise) -> None:
        self.touched[rows[self.block.holds(rows)] - self.block.row] = False

    def touch(self, rows: np.ndarray) -> None:
        """Starts rows that were not touched, each with a vector that depends on the seed, the table and the row."""
        rows = rows[~self.touched[rows - self.block.row]]
        self.put(rows, {"weight": torch.from_numpy(_normal(self._key, rows, self.block.columns))})

    def take(self, rows: np.ndarray) -> dict[str, Tensor]:
        return super().take(rows) | {TOUCHED: torch.from_numpy(self.touched[rows - self.block.row])}

    def put(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        touched = values[TOUCHED].numpy() if TOUCHED in values else np.ones(len(rows), bool)
        self._files.require_room(rows[touched], self._row_bytes)
        super().put(rows[touched], {name: own[touched] for name, own in values.items()})
        self.touched[rows - self.block.row] = touched

    def piece(self, block: Block) -> dict[str, Tensor]:
        rows = np.flatnonzero(self.touched[block.within(self.block)[0]])
        return super().take(rows + block.row) | {ROWS: torch.from_numpy(rows)}

    def is_finite(self) -> bool:
        parts = (self.piece(block) for block in self.block.cut(4 * ROWS_AT_A_TIME))
        return all_finite(own for part in parts for own in part.values())

    def _clear(self) -> None:
        self.touched[self.touched] = False  # marks that were never written stay out of memory

    def _admit(self, rows: slice | Tensor) -> None:
        places = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows.numpy()
        self.put(places[~self.touched[places]] + self.block.row, {})


@compiled
def _normal(key: np.uint64, rows: np.ndarray, columns: int) -> np.ndarray:
    """Box and Muller's pairs, from hashes. `columns` is even."""
    values = np.empty((len(rows), columns), np.float32)
    for place, row in enumerate(rows):
        salt = mix(mix(U64(row) + U64(0x9E3779B97F4A7C15)) ^ key)
        for column in range(0, columns, 2):
            bits = mix(salt + U64(column))
            radius = INITIAL_DEVIATION * np.sqrt(-2 * np.log(((bits >> U64(32)) + 1) / 2.0**32))
            angle = 2 * np.pi * (bits & U64(0xFFFFFFFF)) / 2.0**32
            values[place, column], values[place, column + 1] = radius * np.cos(angle), radius * np.sin(angle)
    return values
