"""The embedding servers, as a trainer sees them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import RayTaskError
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.cluster.server import Update
from trainer.cluster.wire import unwired, wired
from trainer.config.sections.train import TrainSpec
from trainer.distributed.ranks import Ranks
from trainer.embeddings.blocks import Block
from trainer.embeddings.buckets import blocks_of
from trainer.embeddings.planning import TablePlan
from trainer.embeddings.shards import Noise, Piece, RemoteWrite


def answer(references: Any) -> Any:
    """An error that a user can mend is raised as it was, without Ray's trace."""
    try:
        return ray.get(references)
    except RayTaskError as error:
        if isinstance(error.cause, RecmillError | OSError):
            raise error.cause from None
        raise


@dataclass(frozen=True)
class ShardOnServer:
    server: Any
    table: str
    block: Block
    under_way: list[Any]
    """Calls that nobody has waited for, so that servers start and load their rows side by side."""

    def start(self, noise: Noise) -> None:
        self.under_way.append(self._call("start", noise))

    def start_afresh(self, rows: np.ndarray, noise: Noise) -> None:
        self.under_way.append(self._call("start_afresh", rows, noise))

    def touch(self, rows: np.ndarray) -> None:
        self.under_way.append(self._call("touch", rows))

    def take(self, rows: np.ndarray) -> dict[str, Tensor]:
        return dict(answer(self._call("take", rows)))

    def put(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        self.under_way.append(self._call("put", rows, values))

    def fill(self, pieces: Iterable[Piece], sources: np.ndarray | None) -> None:
        """The server reads the pieces from the store itself."""
        self.under_way.append(self._call("fill", pieces, sources))

    def saver(self, block: Block, more: Mapping[str, Tensor]) -> RemoteWrite:
        return lambda folder, name: partial(answer, self.server.save.remote(self.table, block, more, folder, name))

    def is_finite(self) -> bool:
        return bool(answer(self._call("is_finite")))

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.server.on_shard.remote(self.table, method, *arguments)


class ServerHolders:
    """A step's gradients leave with the next request for rows, and each server applies them before it answers that.

    So with S - 1 batches asked for beyond the one that trains, at most S have gradients that are not applied.
    """

    def __init__(self, servers: Sequence[Any], plan: TablePlan, dim: int, settings: TrainSpec, ranks: Ranks) -> None:
        assert settings.hybrid
        self.servers, self.ranks, self.in_files = servers, ranks, bool(settings.table_files)
        self._half = settings.hybrid.wire == "fp16"
        self._updates, self._under_way = [list[Update]() for _ in servers], list[Any]()
        ours = {n: blocks_of(plan, n) for n in range(len(servers)) if n % ranks.count == ranks.rank}
        answer([servers[number].hold.remote(blocks, dim, settings) for number, blocks in ours.items()])
        self.shards: dict[str, list[ShardOnServer]] = {
            name: [
                ShardOnServer(servers[n], name, own[name], self._under_way) for n, own in ours.items() if name in own
            ]
            for name in plan.tables
        }

    def ask(self, places: list[np.ndarray], training: bool) -> Callable[[], Tensor]:
        replies = self._send(places, training)
        return lambda: torch.cat([unwired(*reply) for reply in answer(replies)])

    def update(self, places: list[np.ndarray], gradients: Tensor, rate: float) -> None:
        for updates, own, part in zip(self._updates, places, gradients.split(list(map(len, places))), strict=True):
            updates.append((own, wired(part, self._half), rate))

    def settle(self) -> None:
        if self._updates[0]:
            self._under_way += self._send([None] * len(self.servers), False)
        answer(self._under_way)
        self._under_way.clear()

    def figures(self) -> dict[str, float]:
        counts, disks = zip(*answer([server.figures.remote() for server in self.servers]), strict=True)
        figures: dict[str, float] = {"table_disk_bytes": sum(disks)} if self.in_files else {}
        if seen := sum(counts, Counter[int]()):
            figures["staleness_max"] = max(seen)
            figures["staleness_mean"] = sum(staleness * count for staleness, count in seen.items()) / seen.total()
        return figures

    def _send(self, places: Sequence[np.ndarray | None], training: bool) -> list[Any]:
        updates, self._updates = self._updates, [[] for _ in self.servers]
        return [
            server.exchange.remote(self.ranks.rank, own, wanted, training)
            for server, own, wanted in zip(self.servers, updates, places, strict=True)
        ]
