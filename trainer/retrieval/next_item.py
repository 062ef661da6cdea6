"""Training a next-item model. A batch is runs of rows, and all of its rows share one set of negatives."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import pad_array
from trainer.config.segments import Segment, TrainingPhase
from trainer.config.stored_columns import group_keys, sample_weights
from trainer.data.rows import Rows
from trainer.loop.timeline_lookup import Lookup, computed, stride_for
from trainer.loop.train_step import TrainBatch
from trainer.models.sequential.next_item import NextItemModel, SampledItems
from trainer.retrieval.learner import RetrievalLearner
from trainer.retrieval.runs import RUN, Runs
from trainer.retrieval.training import RetrievalTraining
from trainer.serving.retrieval.towers import TowerName


@dataclass(frozen=True)
class Lesson:
    lookup: Lookup
    choice: SampledItems
    weights: Tensor
    decays: Tensor
    """As a `BatchContrast`'s."""
    total: float
    """The weight of the rows of all ranks."""


class NextItemLearner(RetrievalLearner):
    model: NextItemModel

    def prepare(self, rows: Rows, negative_rate: float) -> TrainBatch:
        now, rng, upload = self.current, np.random.default_rng([*self.occasion, rows.position]), self.transfers.upload
        chosen = now.catalogue.places(group_keys(rows.others, str(self._columns[0])))
        weights = sample_weights(rows.others, self.weight) * (chosen >= 0)
        negatives, firsts = now.sampler.shared(chosen, rng), np.unique(chosen[chosen >= 0])
        # In later epochs one batch would hold the first events of nearly all items, and teach only the unknown row.
        positives = (self._as_known if self.occasion[-1] else self._taught)(now.items.take(firsts))
        items = PackedBatch.concat([self._as_known(now.items.take(negatives)), positives]).unpack()
        targets = np.where(chosen >= 0, len(negatives) + firsts.searchsorted(chosen), 0)

        examples = rows.packed.unpack()
        self._teach_the_others(examples)
        users = self._taught(self.towers.side_of("user", examples)).unpack()
        sequences = self.model.reading.group_rows(
            users, self.layout.number_widths, rows.others[RUN].to_numpy()
        ).with_stochastic_length(rng)
        shares = sequences.partition(self.ranks.count)
        needed = [
            np.union1d(np.arange(len(negatives)), targets[np.isin(sequences.sequence_ids, own)]) for own in shares
        ]
        stride, ours = max(stride_for(self.layout, sequences, shares), *map(len, needed)), needed[self.ranks.rank]
        own, events = sequences.select(shares[self.ranks.rank])

        targets, hits = ours.searchsorted(targets[own]), np.flatnonzero(np.isin(chosen[own], negatives))
        offsets = now.sampler.offsets(np.append(negatives, firsts)[ours], int((chosen >= 0).sum()))
        decays = [pad_array(weights[own], stride), np.bincount(targets, weights[own], stride).astype(np.float32)]
        arrays = targets, offsets, hits * len(negatives) + negatives.searchsorted(chosen[own][hits])
        with self.transfers.aside():
            tensors = list(map(upload, (*arrays, weights[own], np.stack(decays, 1))))
            lookup = Lookup.of(self, self.towers.join_sides(stride, users.take(own), items.take(ours)), events, stride)
        choice = SampledItems(tensors[0], tensors[1], len(negatives), tensors[2])
        lesson = Lesson(lookup, choice, tensors[3], tensors[4], float(weights.sum()))
        return TrainBatch(self.transfers.hand_over(*tensors, *lookup.tensors), lookup.sent, lookup.numbers, lesson)

    def _teach_the_others(self, rows: FeatureBatch) -> None:
        """An id that neither tower reads is known from its first row on, and learns where it is in an event."""
        sides = {name for own in self.towers.fields.values() for name in own}
        tables = {self.features.table_of(name) for name in self.layout.event_slot_counts}
        for name, own in rows.bags.items():
            if name not in sides and (table := self.tables[self.features.table_of(name)]).map and table.name in tables:
                table.marks["updated"][own.ids] = True

    def _dense_backward(self, pooled: Tensor, batch: TrainBatch, scale: float) -> Tensor:
        lesson: Lesson = batch.targets
        model, users, items = self.model, slice(len(lesson.weights)), slice(len(lesson.choice.offsets))
        if not users.stop:
            return torch.zeros_like(pooled)
        self._seed_the_step()
        embeddings, histories = lesson.lookup.inputs(pooled.requires_grad_())
        with self._at_precision():
            vectors, numbers = model.front(embeddings, batch.numbers)
            asked = model.users(vectors[users], numbers[users], *histories)[:, 0]
            loss = (
                model.sampled_softmax(asked, model.items(vectors[items], numbers[items]), lesson.choice)
                @ lesson.weights
            )
        whole = loss + model.front.gates.penalty() * lesson.weights.sum() if model.front.gates else loss
        if l2 := self.embedding_l2:
            whole = whole + (embeddings.square().sum(2) * (lesson.decays @ self._slot_decays)).sum() * (l2 / 2)
        (whole * (scale / (lesson.total or 1))).backward()
        self._loss += loss.detach()
        assert pooled.grad is not None
        return pooled.grad

    def _of_whole_rows(self, tower: TowerName, rows: FeatureBatch) -> Tensor:
        shape = (1, self.model.config.dim) if tower == "user" else (self.model.config.dim,)
        return computed(self, rows, partial(self.towers.run_tower, tower), shape)


class NextItemTraining(RetrievalTraining):
    _runs: tuple[list[Segment], Runs] | None = None

    def _batches(self, stretch: TrainingPhase) -> Generator[Rows, None, None]:
        if not (self._runs and self._runs[0] == stretch.segments):
            maps = self.maps.maps_to_look_up(stretch.segments, self.learner.maps)
            self._runs = stretch.segments, Runs(self.rows, stretch.segments, self.learner.target_columns, maps)
        runs, size = self._runs[1], self.settings.batch_size
        self.journal.expect(self.rows.span(stretch.segments) * size // max(1, len(runs)))
        return runs.batches(size, stretch.order, stretch.epoch, stretch.position)
