"""Counts what one rank reads, sends and holds, for more ranks than this machine could run."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor

from features.io.locations import Location
from trainer.data.pool_reader import _FillTask


@contextmanager
def counted_reading() -> Iterator[Counter[str]]:
    """Counts the `bytes` and `requests` of reads from partitions, and the CPU microseconds of `decoding` row groups.

    The files are read as those in remote storage are, with neighbouring columns in one request.
    """
    counts, lock = Counter[str](), threading.Lock()
    real_open, real_read, real_parquet_file = Location.open, _FillTask.read, pq.ParquetFile

    class CountedFile(FileIO):
        def read(self, size: int | None = -1) -> bytes:
            content = super().read(size)
            with lock:
                counts.update(bytes=len(content), requests=1)
            return content

    def open_counted(location: Location) -> Any:
        return pa.PythonFile(CountedFile(location.path), "r") if "dt=" in location.path else real_open(location)

    def read_timed(task: _FillTask, *arguments: Any) -> Any:
        began = time.thread_time()
        group = real_read(task, *arguments)
        with lock:
            counts.update(decoding=round((time.thread_time() - began) * 1e6))
        return group

    def parquet_file(source: Any, **options: Any) -> Any:
        return real_parquet_file(source, **options | {"pre_buffer": True})

    with (
        patch.object(Location, "open", open_counted),
        patch.object(_FillTask, "read", read_timed),
        patch("pyarrow.parquet.ParquetFile", parquet_file),
    ):
        yield counts


class MirroredRanks:
    """Stands in for torch.distributed on rank 0 of `count`. Every other rank seems to send what this one sends itself.

    The model that it trains means nothing. But the rank reads its real share, and makes its real requests.
    """

    def __init__(self, count: int) -> None:
        self.count = count

    def get_rank(self) -> int:
        return 0

    def get_world_size(self) -> int:
        return self.count

    def new_group(self, **_: Any) -> None:
        pass

    def broadcast_object_list(self, *_: Any) -> None:
        pass

    def all_gather_object(self, values: list[Any], value: Any, _: Any) -> None:
        values[:] = [value] * self.count

    def all_reduce(self, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(wait=lambda: None)

    def all_to_all_single(self, received: Tensor, sent: Tensor, _: list[int], send_counts: list[int], __: Any) -> None:
        received.copy_(torch.from_numpy(np.resize(sent[: send_counts[0]].numpy(), received.shape)))


class CountedCollectives:
    """Passes calls on to torch.distributed or to `MirroredRanks`, and counts the collectives and the bytes sent."""

    def __init__(self, backend: Any = dist) -> None:
        self.backend = backend
        self.sent_bytes: list[float] = []
        """An entry for each all-reduce and all-to-all."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def all_reduce(self, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        ranks = self.backend.get_world_size()
        self.sent_bytes.append(2 * tensor.nbytes * (ranks - 1) / ranks)  # as a ring sends it
        return self.backend.all_reduce(tensor, *arguments, **options)

    def all_to_all_single(
        self, received: Tensor, sent: Tensor, receive_counts: list[int], send_counts: list[int], group: Any
    ) -> None:
        # A mirrored rank's answers are made up. But the average rank sends as much in answers as it receives.
        is_made_up = isinstance(self.backend, MirroredRanks) and len(set(send_counts)) == 1
        rows, counts = (received, receive_counts) if is_made_up else (sent, send_counts)
        self.sent_bytes.append(rows.nbytes - rows[: counts[self.backend.get_rank()]].nbytes)
        self.backend.all_to_all_single(received, sent, receive_counts, send_counts, group)


def is_shared(array: np.ndarray) -> bool:
    """Returns whether the array lies in memory that the ranks of this machine share."""
    bounds = ([int(address, 16) for address in mapping.addr.split("-")] for mapping in _shared_mappings())
    return any(start <= array.ctypes.data < stop for start, stop in bounds)


def private_bytes(arrays: Iterable[np.ndarray]) -> int:
    """Returns the bytes of the arrays that are not shared, plus those of shared pages that this rank has changed."""
    copied_on_write = sum(mapping.anonymous for mapping in _shared_mappings())
    return int(copied_on_write + sum(array.nbytes for array in arrays if not is_shared(array)))


def _shared_mappings() -> list[Any]:
    return [mapping for mapping in psutil.Process().memory_maps(grouped=False) if "recmill-shared" in mapping.path]
