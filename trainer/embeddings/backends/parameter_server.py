"""Tables that `EmbeddingShardStore`s hold, on servers or in the ranks' files.

A batch pulls each of its distinct rows once, pools them on its own device, and pushes their gradients back.
"""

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
from trainer.embeddings.backends.base import TableBackend
from trainer.embeddings.placement.plan import TablePlan
from trainer.embeddings.storage.shard_store import EmbeddingShardStore
from trainer.embeddings.storage.shards import AnyShard
from trainer.kernels.embedding_bags import unique_with_inverse


class ShardStores(Protocol):
    """All the stores of a job, as one rank reaches them.

    `indices` has an array for each store. Vectors and gradients are those of all the arrays, end to end.
    """

    @property
    def shards(self) -> Mapping[str, Sequence[AnyShard]]:
        """By table, the shards that this rank initializes, loads and saves."""

    def pull(self, indices: list[np.ndarray], training: bool) -> Callable[[], Tensor]:
        """Asks for rows. The returned function waits for their vectors."""

    def push(self, indices: list[np.ndarray], gradients: Tensor, lr: float) -> None:
        """Has the stores apply these gradients, now or later."""

    def wait_for_updates(self) -> None:
        """Returns once this rank's gradients have been applied."""

    def usage(self) -> dict[str, float]:
        """Returns figures for the `usage` of the job's result."""


@dataclass(frozen=True)
class PendingPull:
    """A batch's ids, whose distinct rows have been asked for."""

    indices: list[np.ndarray]
    wait_for_vectors: Callable[[], Tensor]
    vector_of_id: Tensor
    """For each id, which of the pulled vectors is its own."""
    bag_starts: Tensor
    """[slots * rows]: where each bag begins among the ids."""
    id_weights: Tensor | None

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Does what `Tensor.record_stream` does, for `Transfers.hand_over`."""
        for tensor in (self.vector_of_id, self.bag_starts, self.id_weights):
            if tensor is not None:
                tensor.record_stream(stream)


class ParameterServerTables(TableBackend):
    """Routes each id to the store that holds its row.

    To find a batch's distinct rows in one pass, the rows of all tables are numbered end to end as *global rows*.
    """

    takes_ids_on_host = True

    def __init__(self, features: FeatureSet, plan: TablePlan, stores: ShardStores, ranks: Ranks) -> None:
        self.stores, self.ranks, self.shards = stores, ranks, stores.shards
        self._lr = 0.0
        self._awaiting_gradients: list[tuple[PendingPull, Tensor]] = []
        offsets = lengths_to_offsets(np.array(list(features.table_heights().values()))).tolist()
        table_starts = dict(zip(plan.tables, offsets, strict=False))
        slots_by_table = InputLayout(features).slot_names_by_table
        self._slot_starts = np.array([table_starts[name] for name, slots in slots_by_table.items() for _ in slots])

        self._store_count = len(plan.bytes)
        store_rows, starts, owners, shifts = [0] * self._store_count, [], [], []
        for name, placement in plan.tables.items():
            for owner, block in placement.blocks:
                starts.append(table_starts[name] + block.row)
                owners.append(owner)
                shifts.append(store_rows[owner] - starts[-1])
                store_rows[owner] += block.rows
        self._block_starts = np.array(starts, np.int64)
        self._block_owners = np.array(owners, np.uint16 if self._store_count <= 2**16 else np.int64)  # sorts faster
        self._block_shifts = np.array(shifts, np.int64)
        """What to add to a block's global rows to get their indices in its store."""

    def send(self, ids: KeyedJaggedTensor) -> tuple[PendingPull]:
        """Asks each store for the distinct rows that it holds of these ids."""
        global_rows = ids.values().numpy() + self._slot_starts.repeat(ids.length_per_key())
        distinct, distinct_of_id = unique_with_inverse(global_rows)
        blocks = np.searchsorted(self._block_starts, distinct, "right") - 1
        owners = self._block_owners[blocks]
        by_owner = np.argsort(owners, kind="stable")
        vector_of_distinct = np.empty(len(distinct), np.int64)
        vector_of_distinct[by_owner] = np.arange(len(distinct))
        counts = np.bincount(owners, minlength=self._store_count)
        indices = np.split((distinct + self._block_shifts[blocks])[by_owner], np.cumsum(counts)[:-1])
        wait_for_vectors = self.stores.pull(indices, torch.is_grad_enabled())
        device, id_weights = self.ranks.device, ids.weights_or_none()
        vector_of_id = upload(torch.from_numpy(vector_of_distinct[distinct_of_id]), device)
        bag_starts = upload(ids.offsets()[:-1], device)
        id_weights = None if id_weights is None else upload(id_weights, device)
        return (PendingPull(indices, wait_for_vectors, vector_of_id, bag_starts, id_weights),)

    def pooled(self, sent: tuple[PendingPull]) -> Tensor:
        """Waits for the pulled vectors, and pools them into [rows, slots, dim]."""
        (pull,) = sent
        vectors = upload(pull.wait_for_vectors(), self.ranks.device)
        if torch.is_grad_enabled():
            self._awaiting_gradients.append((pull, vectors.requires_grad_()))
        bags = torch.nn.functional.embedding_bag(
            pull.vector_of_id, vectors, pull.bag_starts, mode="sum", per_sample_weights=pull.id_weights
        )
        return bags.view(len(self._slot_starts), -1, vectors.shape[1]).transpose(0, 1).contiguous()

    def finish_step(self) -> None:
        """Pushes the gradients. Stores sum those of the ranks, so dividing gives the mean that torchrec takes."""
        pull, vectors = self._awaiting_gradients.pop()
        assert vectors.grad is not None
        self.stores.push(pull.indices, vectors.grad.cpu().div_(self.ranks.count), self._lr)

    def set_learning_rate(self, lr: float) -> None:
        """Sets the rate that goes with the next gradients."""
        self._lr = lr

    def wait_for_updates(self) -> None:
        """Returns once every rank's gradients have been applied."""
        self.stores.wait_for_updates()
        self.ranks.barrier()

    def usage(self) -> dict[str, float]:
        """Returns the stores' figures."""
        return self.stores.usage()

    @contextmanager
    def open_shards(self) -> Iterator[None]:
        """Waits for all ranks' updates before the block, and for all their writes after it."""
        self.wait_for_updates()
        yield
        self.wait_for_updates()


class RankShardStores:
    """`ShardStores` without servers: each rank has one store, in files. Pulls and pushes are all-to-alls."""

    def __init__(self, plan: TablePlan, dim: int, settings: TrainSpec, ranks: Ranks) -> None:
        self.ranks = ranks
        self.store = EmbeddingShardStore(plan.blocks_of(ranks.rank), dim, settings)
        self.shards = {name: [self.store.shards[name]] if name in self.store.shards else [] for name in plan.tables}

    def pull(self, indices: list[np.ndarray], training: bool) -> Callable[[], Tensor]:
        """Exchanges the indices now. The returned function reads and exchanges the vectors."""
        local_indices, send_counts, receive_counts = self._exchange_indices(indices)
        return lambda: self.ranks.all_to_all(self.store.read(local_indices, training), receive_counts, send_counts)

    def push(self, indices: list[np.ndarray], gradients: Tensor, lr: float) -> None:
        """Exchanges the gradients, and applies those for this rank's store."""
        local_indices, send_counts, receive_counts = self._exchange_indices(indices)
        self.store.update(local_indices, self.ranks.all_to_all(gradients, send_counts, receive_counts), lr)

    def wait_for_updates(self) -> None:
        """Does nothing, as `push` applies them at once."""

    def usage(self) -> dict[str, float]:
        """Returns the disk space that all ranks' files take."""
        return {"table_disk_bytes": sum(self.ranks.all_gather(self.store.disk_bytes))}

    def _exchange_indices(self, indices: list[np.ndarray]) -> tuple[np.ndarray, list[int], list[int]]:
        """Returns all ranks' indices into this rank's store, and how many it sent to and received from each rank."""
        send_counts, ones = list(map(len, indices)), [1] * self.ranks.count
        receive_counts = self.ranks.all_to_all(torch.tensor(send_counts), ones, ones).tolist()
        received = self.ranks.all_to_all(torch.from_numpy(np.concatenate(indices)), send_counts, receive_counts)
        return received.numpy(), send_counts, receive_counts
