"""An embedding server: the Ray actor around a `Holder`. Ray runs one trainer's calls in the order they were made."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.allocator import keep_freed_blocks
from trainer.checkpoint.tensor_files import write_tensors
from trainer.cluster.wire import Wired, unwired, wired
from trainer.config.sections.train import TrainSpec
from trainer.distributed.host_memory import host_memory
from trainer.embeddings.blocks import Block
from trainer.embeddings.shard_store import EmbeddingShardStore

Update = tuple[np.ndarray, Wired, float]
"""A batch's places, their gradients, and the rate."""


class EmbeddingServer:
    def __init__(self, threads: int) -> None:
        logging.disable(logging.INFO)
        torch.set_num_threads(threads)
        keep_freed_blocks()

    def machine(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), host_memory()

    def hold(self, blocks: Mapping[str, Block], dim: int, settings: TrainSpec) -> None:
        assert settings.hybrid
        self._holder, self._half = EmbeddingShardStore(blocks, dim, settings), settings.hybrid.wire == "fp16"
        self._unapplied, self._staleness = Counter[int](), Counter[int]()

    def exchange(
        self, trainer: int, updates: Sequence[Update], wanted: np.ndarray | None, training: bool
    ) -> Wired | None:
        """One message brings the gradients of earlier batches, and asks for the rows of a later one."""
        for places, gradients, rate in updates:
            self._holder.update(places, unwired(*gradients), rate)
            self._unapplied[trainer] -= 1
        if wanted is None:
            return None
        if training:
            self._unapplied[trainer] += 1
            self._staleness[self._unapplied[trainer]] += 1
        return wired(self._holder.read(wanted.copy(), training), self._half and training)

    def on_shard(self, table: str, method: str, *arguments: Any) -> Any:
        return getattr(self._holder.shards[table], method)(*arguments)

    def save(self, table: str, block: Block, more: Mapping[str, Tensor], folder: Location, name: str) -> None:
        """The trainer has made the folder. A server that cannot see it must fail, and not make one of its own."""
        tensors = self._holder.shards[table].piece(block) | dict(more)
        write_tensors(folder, name, {part: own.contiguous() for part, own in tensors.items()})

    def figures(self) -> tuple[Counter[int], int]:
        """How many batches were looked up at each staleness, and the disk that its files take."""
        return self._staleness, self._holder.disk_bytes
