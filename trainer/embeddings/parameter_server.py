"""Tables that holders keep. A batch pulls each of its distinct rows once, pools them here, and pushes gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from features.columns.ragged import lengths_to_offsets
from features.config.feature_set import FeatureSet
from trainer.batch.input_layout import InputLayout
from trainer.batch.uploads import upload
from trainer.config.sections.train import TrainSpec
from trainer.distributed.ranks import Ranks
from trainer.embeddings.buckets import blocks_of
from trainer.embeddings.planning import TablePlan
from trainer.embeddings.shard_store import EmbeddingShardStore
from trainer.embeddings.shards import AnyShard
from trainer.kernels.embedding_bags import unique_with_inverse


class Holders(Protocol):
    """Places are given as an array for each holder. Vectors and gradients are those of all, end to end."""

    @property
    def shards(self) -> Mapping[str, Sequence[AnyShard]]:
        """Those that this rank looks after."""

    def ask(self, places: list[np.ndarray], training: bool) -> Callable[[], Tensor]: ...

    def update(self, places: list[np.ndarray], gradients: Tensor, rate: float) -> None: ...

    def settle(self) -> None:
        """Returns once this rank's updates have been applied."""

    def figures(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class Pull:
    places: list[np.ndarray]
    vectors: Callable[[], Tensor]
    numbers: Tensor
    """For each id, its vector's."""
    ids: KeyedJaggedTensor

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self.numbers.record_stream(stream)
        self.ids.record_stream(stream)


class ParameterServerTables:
    """In the place of `ShardedTables`."""

    def __init__(self, features: FeatureSet, plan: TablePlan, holders: Holders, ranks: Ranks) -> None:
        self.holders, self.ranks, self.shards = holders, ranks, holders.shards
        self._rate, self._learning = 0.0, list[tuple[Pull, Tensor]]()
        # All tables' rows are numbered end to end. A block's shift takes such a number to a place with its holder.
        starts = dict(
            zip(
                plan.tables,
                lengths_to_offsets(np.array(list(features.table_heights().values()))).tolist(),
                strict=False,
            )
        )
        self._key_starts = np.array(
            [starts[t] for t, keys in InputLayout(features).slot_names_by_table.items() for _ in keys]
        )
        taken, blocks = [0] * len(plan.bytes), []
        for name, own in plan.tables.items():
            for holder, block in own.blocks:
                blocks.append((first := starts[name] + block.row, holder, taken[holder] - first))
                taken[holder] += block.rows
        self._edges, owners, self._shifts = np.array(blocks, np.int64).T.copy()
        self._owners, self._count = owners.astype(np.uint16 if len(taken) <= 2**16 else np.int64), len(taken)

    def send(self, ids: KeyedJaggedTensor) -> tuple[Pull]:
        distinct, numbers = unique_with_inverse(
            ids.values().cpu().numpy() + self._key_starts.repeat(ids.length_per_key())
        )
        blocks = np.searchsorted(self._edges, distinct, "right") - 1
        order, renumbered = np.argsort(self._owners[blocks], kind="stable"), np.empty(len(distinct), np.int64)
        renumbered[order] = np.arange(len(order))
        counts = np.bincount(self._owners[blocks], minlength=self._count)
        places = np.split((distinct + self._shifts[blocks])[order], np.cumsum(counts)[:-1])
        vectors = self.holders.ask(places, torch.is_grad_enabled())
        return (Pull(places, vectors, upload(torch.from_numpy(renumbered[numbers]), self.ranks.device), ids),)

    def pooled(self, sent: tuple[Pull]) -> Tensor:
        """[batch, fields, dim]"""
        (pull,) = sent
        ids, vectors = pull.ids, upload(pull.vectors(), self.ranks.device)
        if torch.is_grad_enabled():
            self._learning.append((pull, vectors.requires_grad_()))
        bags = torch.nn.functional.embedding_bag(
            pull.numbers, vectors, ids.offsets()[:-1], mode="sum", per_sample_weights=ids.weights_or_none()
        )
        return bags.view(len(self._key_starts), ids.stride(), vectors.shape[1]).transpose(0, 1).contiguous()

    def finish_step(self) -> None:
        """The gradient is for a mean over the ranks, as torchrec takes, and holders add theirs up."""
        pull, vectors = self._learning.pop()
        assert vectors.grad is not None
        self.holders.update(pull.places, vectors.grad.cpu().div_(self.ranks.count), self._rate)

    def set_rate(self, lr: float) -> None:
        self._rate = lr

    def set_step(self, step: int) -> None:
        """No optimizer that fbgemm has for a CPU counts steps."""

    def settle(self) -> None:
        """Returns once every rank's updates have been applied."""
        self.holders.settle()
        self.ranks.barrier()

    def figures(self) -> dict[str, float]:
        return self.holders.figures()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For reading or writing the shards. Meanwhile no rank looks anything up."""
        self.settle()
        yield
        self.settle()


class RankHolders:
    """Each rank is a holder, and all update in step."""

    def __init__(self, plan: TablePlan, dim: int, settings: TrainSpec, ranks: Ranks) -> None:
        self.own, self.ranks = EmbeddingShardStore(blocks_of(plan, ranks.rank), dim, settings), ranks
        self.shards = {name: [self.own.shards[name]] if name in self.own.shards else [] for name in plan.tables}

    def ask(self, places: list[np.ndarray], training: bool) -> Callable[[], Tensor]:
        wanted, sent, received = self._dealt(places)
        return lambda: self.ranks.all_to_all(self.own.read(wanted, training), received, sent)

    def update(self, places: list[np.ndarray], gradients: Tensor, rate: float) -> None:
        wanted, sent, received = self._dealt(places)
        self.own.update(wanted, self.ranks.all_to_all(gradients, sent, received), rate)

    def settle(self) -> None:
        pass

    def figures(self) -> dict[str, float]:
        return {"table_disk_bytes": sum(self.ranks.all_gather(self.own.disk_bytes))}

    def _dealt(self, places: list[np.ndarray]) -> tuple[np.ndarray, list[int], list[int]]:
        """The places that all ranks want of this one, how many it wants of each, and how many each wants of it."""
        sent, ones = list(map(len, places)), [1] * self.ranks.count
        received = self.ranks.all_to_all(torch.tensor(sent), ones, ones).tolist()
        return self.ranks.all_to_all(torch.from_numpy(np.concatenate(places)), sent, received).numpy(), sent, received
