"""A learner whose batches are users against candidates. Each rank computes a share of both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batch.columns import has_weights
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import pad_array, rank_slice, to_keyed_jagged
from trainer.config.pipeline import Pipeline
from trainer.config.stored_columns import NO_GROUP, group_keys, sample_weights
from trainer.data.rows import Rows
from trainer.distributed.ranks import Ranks
from trainer.embeddings.oov_training import as_known, taught
from trainer.embeddings.parameter_server import Holders
from trainer.embeddings.planning import TablePlan
from trainer.loop.train_step import FEWEST_FOR_NORMS, TrainBatch, TrainStep
from trainer.models.output_biases import OutputBias
from trainer.models.retrieval.base import RetrievalModel
from trainer.retrieval.catalogue import Catalogue
from trainer.retrieval.hard_negatives import HardTable
from trainer.retrieval.negatives import Sampler
from trainer.serving.retrieval.towers import TowerInputs, TowerName


class _OfAllRanks(torch.autograd.Function):
    """Every rank's rows together. A row's gradient is the sum of what all ranks find for it."""

    @staticmethod
    def forward(context: Any, own: Tensor, rows: slice, count: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
        context.rows, context.add_up, whole = rows, add_up, own.new_zeros(count, *own.shape[1:], dtype=torch.float32)
        whole[rows] = own
        return add_up(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.add_up(gradient.contiguous().clone())[context.rows], None, None, None


@dataclass(frozen=True)
class BatchContrast:
    """A model's `Contrast`."""

    ranks: Ranks
    own_items: slice
    targets: Tensor
    weights: Tensor
    keys: Tensor
    shared_offsets: Tensor
    exception_places: Tensor
    exception_offsets: Tensor
    decays: Tensor
    """[rows, 2]: how much of the batch each row's user and item stand for, for the L2."""

    @property
    def users(self) -> slice:
        return slice(len(self.targets))

    @property
    def items(self) -> slice:
        return slice(self.own_items.stop - self.own_items.start)

    @property
    def tensors(self) -> list[Tensor]:
        return [own for own in vars(self).values() if isinstance(own, Tensor)]

    def offsets(self) -> Tensor:
        return self.shared_offsets.repeat(len(self.targets), 1).put_(self.exception_places, self.exception_offsets)

    def of_all_ranks(self, own: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return own
        return _OfAllRanks.apply(own, self.own_items, len(self.keys), self.ranks.add_up)


@dataclass(frozen=True)
class Pass:
    """What stays the same through an epoch of a stretch."""

    catalogue: Catalogue
    items: FeatureBatch
    sampler: Sampler
    hard: HardTable | None


class RetrievalLearner(TrainStep):
    model: RetrievalModel
    current: Pass

    def __init__(
        self, pipeline: Pipeline, model: RetrievalModel, plan: TablePlan, ranks: Ranks, holders: Holders | None = None
    ) -> None:
        super().__init__(pipeline, model, plan, ranks, holders)
        assert pipeline.retrieval and pipeline.data.catalogue
        spec, self.towers = pipeline.retrieval, TowerInputs(model, pipeline.model, pipeline.data)
        self._columns = [name and f"{name}__key" for name in (pipeline.data.catalogue.item, spec.user, spec.hard_by)]
        self._weighted = any(has_weights(self.features.features[name]) for name in self.layout.slot_counts)
        sides = [[name in own for own in self.towers.names.values()] for name in self.layout.slot_counts]
        of_slots = torch.tensor(np.repeat(sides, list(self.layout.slot_counts.values()), 0), device=self.device)
        self._slot_decays = (of_slots * self._slot_shares).T

    def _output_biases(self) -> list[OutputBias]:
        """A score is a product of two vectors, and has no base rate."""
        return []

    @property
    def target_columns(self) -> list[str]:
        return list(filter(None, [*self._columns, self.weight]))

    def prepare(self, rows: Rows, negative_rate: float) -> TrainBatch[BatchContrast]:
        now, ranks, upload = self.current, self.ranks, self.transfers.upload
        items, users, hard = (group_keys(rows.others, c) if c else np.full(len(rows), NO_GROUP) for c in self._columns)
        if now.hard:
            now.hard.warn_if_unused(hard)
        chosen = now.catalogue.places(items)
        drawn = now.sampler.draw(chosen, users, hard, np.random.default_rng([*self.occasion, rows.position]))
        weights = sample_weights(rows.others, self.weight) * (chosen >= 0)

        (own_users, most_users), (own_items, most_items) = (
            rank_slice(count, ranks.rank, ranks.count) for count in (len(rows), len(drawn.places))
        )
        size, positives = max(most_users, most_items), self._taught(now.items.take(drawn.places[: drawn.chosen]))
        candidates = PackedBatch.concat(
            [positives, self._as_known(now.items.take(drawn.places[drawn.chosen :]))]
        ).unpack()
        people = self._taught(self.towers.side_of("user", rows.packed.unpack())).unpack()
        packed = self._packed(self.towers.join_sides(size, people[own_users], candidates[own_items])).expand_steps(
            self.layout
        )

        of_items = np.bincount(drawn.targets, weights, len(drawn.places)).astype(np.float32)
        row, column, offset = drawn.exceptions
        ours = (row >= own_users.start) & (row < own_users.stop)
        arrays = (
            *(drawn.targets[own_users], weights[own_users], now.catalogue.keys[drawn.places], drawn.offsets),
            *((row[ours] - own_users.start) * len(drawn.places) + column[ours], offset[ours]),
            np.stack([pad_array(weights[own_users], size), pad_array(of_items[own_items], size)], 1),
        )
        with self.transfers.aside():
            contrast, numbers = BatchContrast(ranks, own_items, *map(upload, arrays)), upload(packed.numbers)
            sent = self.sharded.send(to_keyed_jagged(packed, upload))
        return TrainBatch(self.transfers.hand_over(numbers, *contrast.tensors, *sent), sent, numbers, contrast)

    def _packed(self, examples: FeatureBatch) -> PackedBatch:
        return PackedBatch.pack(examples, self._weighted, bool(self.layout.stepped_id_features))

    def _taught(self, side: FeatureBatch) -> PackedBatch:
        return taught(self._packed(side), [self.tables[self.features.table_of(name)] for name in side.bags])

    def _as_known(self, items: FeatureBatch) -> PackedBatch:
        bags = {name: as_known(own, self.tables[self.features.table_of(name)]) for name, own in items.bags.items()}
        return self._packed(FeatureBatch(bags, items.numbers))

    def _dense_backward(self, pooled: Tensor, batch: TrainBatch[BatchContrast], scale: float) -> Tensor:
        contrast, front, share_of_step = batch.targets, self.model.front, scale / self.settings.batch_size
        self._seed_the_step()
        for norm in self._norms:
            norm.train(min(contrast.users.stop, contrast.items.stop) >= FEWEST_FOR_NORMS)
        with self._at_precision():
            vectors, numbers = front(pooled.requires_grad_(), batch.numbers)
            losses = self.model.loss(vectors, numbers, contrast)
        loss = losses.float() @ contrast.weights
        ((loss + front.gates.penalty() * contrast.weights.sum() if front.gates else loss) * share_of_step).backward()
        self._loss += loss.detach()
        assert pooled.grad is not None
        decay = (contrast.decays @ self._slot_decays)[..., None] * (self.embedding_l2 * share_of_step)
        return pooled.grad.addcmul_(pooled.detach(), decay).contiguous()

    @torch.no_grad()
    def vectors(self, tower: TowerName, side: FeatureBatch) -> Tensor:
        """Of all of these rows, on every rank. Always in fp32, as in serving."""
        training = self.model.training
        self.model.eval()
        found = self.towers.vectors(tower, side, self._of_whole_rows)
        self.model.train(training)
        self.sharded.set_step(self.steps)  # fbgemm counts every forward pass as a step
        return found

    def _of_whole_rows(self, tower: TowerName, rows: FeatureBatch) -> Tensor:
        own, size = rank_slice(len(rows), self.ranks.rank, self.ranks.count)
        ours = self._packed(rows).padded_slice(own, size).expand_steps(self.layout)
        pooled = self.sharded.pooled(self.sharded.send(to_keyed_jagged(ours, self.transfers.upload)))
        found = self.towers.run_tower(tower, pooled, self.transfers.upload(ours.numbers))
        return _OfAllRanks.apply(found[: own.stop - own.start], own, len(rows), self.ranks.add_up)
