"""The learner of a ranker that reads timelines. A rank's share of a batch is sequences that make equal work."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from features.columns.ragged import lengths_to_offsets
from trainer.batch.packed_batch import PackedBatch
from trainer.data.rows import Rows
from trainer.embeddings.oov_training import taught
from trainer.loop.targets import Targets
from trainer.loop.timeline_lookup import Lookup, computed, stride_for
from trainer.loop.train_step import TrainBatch, TrainStep
from trainer.models.base import ModelWithEncoder
from trainer.models.output_biases import OutputBias
from trainer.models.sequential.dlrm_hstu import DLRMHSTU


@dataclass(frozen=True)
class Lesson:
    lookup: Lookup
    targets: Targets
    edges: list[int]
    """Among the sequences, between the parts whose gradients are accumulated."""


class TimelineLearner(TrainStep):
    model: DLRMHSTU

    def _output_biases(self) -> list[OutputBias]:
        name = f"head.{len(self.model.head) - 1}.bias"
        return [OutputBias(output, name, self.model.get_parameter(name), output) for output in range(self.tasks.width)]

    def prepare(self, rows: Rows, negative_rate: float) -> TrainBatch[Lesson]:
        examples, each, upload = (
            taught(rows.packed, self._fields_tables).unpack(),
            self.settings.accumulate,
            self.transfers.upload,
        )
        sequences = self.model.reading.group_rows(examples, self.layout.number_widths)
        sequences = sequences.with_stochastic_length(np.random.default_rng([*self.occasion, rows.position]))
        dealt = sequences.partition(self.ranks.count * each)
        by_rank = [dealt[first : first + each] for first in range(0, len(dealt), each)]
        shares = list(map(np.concatenate, by_rank))
        own, events = sequences.select(shares[self.ranks.rank])
        with self.transfers.aside():
            targets = Targets.of(rows.others.take(own), self.tasks, self.weight, negative_rate, upload)
            lookup = Lookup.of(self, examples.take(own), events, stride_for(self.layout, sequences, shares))
            l2_shares = self._l2_shares(rows.packed, own, targets)
        lesson = Lesson(
            lookup, targets, lengths_to_offsets(np.array(list(map(len, by_rank[self.ranks.rank])))).tolist()
        )
        arrive = self.transfers.hand_over(l2_shares, *targets.tensors, *lookup.tensors)
        bias_changes = self.base_rates.observe(rows.others, negative_rate)
        return TrainBatch(arrive, lookup.sent, lookup.numbers, lesson, bias_changes, l2_shares)

    def _dense_backward(self, pooled: Tensor, batch: TrainBatch[Lesson], scale: float) -> Tensor:
        settings, lesson, front = self.settings, batch.targets, self.model.front
        share_of_step, pooled.grad = scale / (settings.batch_size * settings.accumulate), torch.zeros_like(pooled)
        assert batch.l2_shares is not None
        self._seed_the_step()
        for first, stop in (own for own in pairwise(lesson.edges) if own[0] < own[1]):
            embeddings, whole = lesson.lookup.inputs(pooled.requires_grad_())
            (own, *_), histories = zip(*(each.slice_sequences(first, stop) for each in whole), strict=True)
            embeddings, targets = embeddings[own], lesson.targets[own]
            with self._at_precision():
                losses = targets.losses(self.model(*front(embeddings, batch.numbers[own]), *histories))
            if len(self._products):
                self._products += self.task_weights.products_of(losses, embeddings)
            loss = losses @ self.task_weights.values
            penalty = (embeddings.square() * batch.l2_shares[own]).sum() * (self.embedding_l2 / 2)
            if front.gates:
                penalty = penalty + front.gates.penalty() * targets.row_weights.sum()
            ((loss + penalty) * share_of_step).backward()
            self._loss += loss.detach()
        return pooled.grad

    def outputs(self, batch: PackedBatch) -> np.ndarray:
        found = computed(self, batch.unpack(), ModelWithEncoder(self.model).eval(), (self.tasks.width,))
        self.model.train()
        return found.cpu().numpy()
