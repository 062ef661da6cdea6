"""The objective of rankers that see one row at a time. Each rank takes a contiguous slice of the batch."""

import math

import numpy as np
import torch
from torch import Tensor

from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import rank_slice
from trainer.data.batches import RowBatch
from trainer.models.base import ModelWithEncoder
from trainer.models.output_biases import OutputBias, find_output_biases
from trainer.objectives.base import StepSums
from trainer.objectives.ranking.base import RankingBatch, RankingObjective


class RowRankingObjective(RankingObjective[RankingBatch]):
    """The slice is padded to the same size on every rank. The padding goes through the tables, but not the model."""

    def _output_biases(self) -> list[OutputBias]:
        return find_output_biases(self.model, self.ranks.device)

    def prepare(self, rows: RowBatch, negative_rate: float) -> RankingBatch:
        local, padded_size = rank_slice(len(rows), self.ranks.rank, self.ranks.count)
        packed = self.tables.with_oov_training(rows.packed, self.layout.slot_counts)
        packed = packed.padded_slice(local, padded_size).expand_steps(self.layout)
        with self.transfers.side_stream():
            targets = self._targets(rows.extras if self.ranks.count == 1 else rows.extras[local], negative_rate)
            numbers = self.transfers.upload(packed.numbers[: len(targets)])
            l2_shares = self._l2_shares(rows.packed, local, targets)
            sent_ids = self.tables.send(packed)
        wait = self.transfers.hand_over(numbers, l2_shares, *targets.tensors, *sent_ids)
        bias_changes = self.base_rates.observe(rows.extras, negative_rate)
        return RankingBatch(wait, sent_ids, numbers, targets, l2_shares, bias_changes)

    def backward(self, batch: RankingBatch, pooled: Tensor, loss_scale: float, sums: StepSums) -> Tensor:
        self.base_rates.apply(batch.bias_changes)
        row_count = len(batch.targets)
        row_scale = self._row_scale(loss_scale)
        l2 = self.embedding_l2
        micro_batch_size = max(1, math.ceil(row_count / self.settings.accumulate))
        gradients = []
        for start in range(0, row_count, micro_batch_size):
            part = slice(start, min(start + micro_batch_size, row_count))
            embeddings, targets = pooled[part].requires_grad_(), batch.targets[part]
            self.set_batch_norm_mode(len(targets))
            with self.autocast():
                fields, numbers = self.model.front(embeddings, batch.numbers[part])
                task_losses = self.model.losses(fields, numbers, targets)
            loss = self._weighted_loss(task_losses, embeddings, sums)
            (self.with_selection_penalty(loss, targets.row_weights) * row_scale).backward()
            gradient = torch.zeros_like(embeddings) if embeddings.grad is None else embeddings.grad
            if l2:  # the penalty's gradient is added directly, which is quicker than through autograd
                gradient.addcmul_(embeddings.detach(), l2 * row_scale * batch.l2_shares[part])
            gradients.append(gradient)
        if row_count < len(pooled):
            gradients.append(torch.zeros_like(pooled[row_count:]))
        return gradients[0].contiguous() if len(gradients) == 1 else torch.cat(gradients)

    @torch.no_grad()
    def local_outputs(self, batch: PackedBatch) -> np.ndarray:
        row_count = len(batch)
        padded_size = max(1, self.ranks.max_of(row_count))
        packed = batch.padded_slice(slice(0, row_count), padded_size).expand_steps(self.layout)
        pooled = self.tables.pooled_for_scoring(self.tables.send(packed))
        if not row_count:
            return np.zeros((0, self.tasks.width), np.float32)
        outputs = ModelWithEncoder(self.model)(pooled[:row_count], self.transfers.upload(packed.numbers[:row_count]))
        return outputs.float().cpu().numpy().reshape(row_count, self.tasks.width)
