"""A model with its tables and optimizers, on one rank: takes steps and scores rows. Every rank makes the same calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from features.errors import RecmillError
from trainer.data.batches import jagged, share
from trainer.data.columns import sample_weights
from trainer.data.rows import Rows
from trainer.embeddings.blocks import Block
from trainer.embeddings.planning import TablePlan
from trainer.embeddings.preloaded import Preloaded
from trainer.embeddings.sharded import ShardedTables
from trainer.embeddings.table import RowMap, Table
from trainer.examples import Examples, binary_labels
from trainer.loop.optimizers import DenseOptimizers
from trainer.loop.ranks import Ranks
from trainer.models.base import RankingModel
from trainer.settings import Pipeline

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE, LOSS_SCALE_STEPS = 2.0**16, 2000
FLAGS = 2


class Diverged(RecmillError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged at step {step}. Nothing of that was saved, and the last checkpoint stands. Lower the "
            "learning rates, set train.clip_norm, or give raw features with large values a normalizer, such as log1p."
        )


@dataclass(frozen=True)
class Prepared:
    """This rank's share of a batch, with its ids on their way."""

    sent: Any
    numbers: Tensor
    labels: Tensor
    weights: Tensor
    negative_rate: float


class Learner:
    def __init__(self, pipeline: Pipeline, model: RankingModel, plan: TablePlan, ranks: Ranks) -> None:
        self.settings, self.features, self.plan, self.ranks = pipeline.train, pipeline.data, plan, ranks
        self.label, self.weight, self.device = pipeline.label, pipeline.weight_column, ranks.device
        self.steps, self.loss_scale = 0, FIRST_LOSS_SCALE
        self.sharded = ShardedTables(self.features, model.table_dim, self.settings, plan, self.device)
        self.model = model.to(self.device)
        self.optimizers = DenseOptimizers(model, self.settings.dense_optimizer, self.settings.schedule)
        with self.sharded.opened():
            self.tables = {name: self._table(name) for name in self.features.tables}
        frozen = [self.settings.table(self.features.table_of(name)).frozen for name in self.sharded.fields]
        self._frozen = np.flatnonzero(frozen).tolist()

        # One buffer has the dense gradients, and after them the figures of a step, so one message adds them all up.
        sizes = [weight.numel() for weight in model.parameters()]
        self._sums = torch.zeros(sum(sizes) + 2 + FLAGS, device=self.device)
        self._gradients, self._figures = self._sums.split([sum(sizes), 2 + FLAGS])
        for weight, gradient in zip(model.parameters(), self._gradients.split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)

    def _table(self, name: str) -> Table:
        feature, file = self.features.features[self.features.tables[name][0]], self.settings.table(name).load
        return Table(
            name,
            Block(0, feature.table_rows or 0, 0, self.model.table_dim),
            self.sharded.shards[name],
            self.settings.seed,
            feature.zch.layout if feature.zch else None,
            self.ranks.add_up if self.plan.tables[name].sharding == "row_wise" else None,
            Preloaded.read(file, feature, self.model.config.embedding_dim, f"train.tables.{name}.load")
            if file
            else None,
        )

    @property
    def maps(self) -> dict[str, RowMap]:
        return {name: table.map for name, table in self.tables.items() if table.map}

    def move_to(self, maps: Mapping[str, RowMap]) -> None:
        with self.sharded.opened():
            for name, new in maps.items():
                self.tables[name].move_to(new)

    def prepare(self, rows: Rows, negative_rate: float) -> Prepared:
        """From a global batch, which every rank needs whole in order to tell an id's first event."""
        taught = {
            name: self.tables[table].teach(rows.examples.bags[name])
            for table, names in self.features.tables.items()
            for name in names
        }
        own, size = share(len(rows), self.ranks.rank, self.ranks.count)
        examples = Examples(taught, rows.examples.dense)[own]
        arrays = (
            examples.dense,
            binary_labels(rows.others, self.label)[own],
            sample_weights(rows.others, self.weight)[own],
        )
        numbers, labels, weights = (torch.tensor(each, device=self.device) for each in arrays)
        return Prepared(self._send(examples, size), numbers, labels, weights, negative_rate)

    def _send(self, examples: Examples, size: int) -> Any:
        return self.sharded.send(jagged(examples, size).to(self.device, non_blocking=True))

    def step(self, batch: Prepared, flags: Sequence[bool] = (False,) * FLAGS) -> tuple[float, list[bool]]:
        """Trains on a batch. Gives the sum of its log losses, and for each flag whether any rank has it set.

        The tables' backward pass is also their update. So the dense part goes first, on its own, and the gradient that
        it leaves for the tables is accumulated, clipped and checked like any other before they see it.
        """
        settings, sparse = self.settings, self.settings.sparse_optimizer
        # First, as fbgemm notes the rate in the forward pass.
        self.sharded.set_rate(sparse.lr * (sparse.schedule or settings.schedule).at(self.steps))
        pooled = self.sharded.pooled(batch.sent)
        scale = self.loss_scale if settings.precision == "fp16" else 1
        self._sums.zero_()
        gradient = self._dense_backward(pooled.detach(), batch, scale)
        if self._frozen:
            gradient[:, self._frozen] = 0
        self._figures[1] = torch.linalg.vector_norm(gradient).square()
        self._figures[2:] = torch.tensor(flags)
        self.ranks.add_up(self._sums)
        self._figures[1] += torch.linalg.vector_norm(self._gradients).square()
        loss, squares, *raised = self._figures.tolist()
        norm = math.sqrt(squares) / scale

        if not math.isfinite(loss) or (not math.isfinite(norm) and scale <= 1):
            raise Diverged(self.steps + 1)
        if math.isfinite(norm):
            factor = min(1, (settings.clip_norm or math.inf) / (norm + 1e-6)) / scale
            self._gradients *= factor
            self.optimizers.step(self.steps)
            pooled.backward(gradient.mul_(factor * self.ranks.count))  # torchrec takes the mean over the ranks
        else:  # fp16 overflowed, and the batch is passed over
            self.loss_scale /= 2
            pooled.backward(gradient.zero_())
        self.sharded.update_replicated()
        self.steps += 1
        if settings.precision == "fp16" and self.steps % LOSS_SCALE_STEPS == 0:
            self.loss_scale *= 2
        return loss, [each > 0 for each in raised]

    def _dense_backward(self, pooled: Tensor, batch: Prepared, scale: float) -> Tensor:
        """Gives the gradient of the pooled embeddings. The rows that only pad them never reach the model."""
        settings, rows, gradient = self.settings, len(batch.labels), torch.zeros_like(pooled)
        # Seeded by the step, so that a resumed run draws what an unbroken one does.
        seed = (settings.seed * 1_000_003 + self.steps * 65_537 + self.ranks.rank) % 2**63
        torch.cuda.manual_seed(seed) if self.device.type == "cuda" else torch.default_generator.manual_seed(seed)
        size = max(1, -(-rows // settings.accumulate))
        for own in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            embeddings, weights = pooled[own].requires_grad_(), batch.weights[own]
            with torch.autocast(self.device.type, PRECISIONS[settings.precision], settings.precision != "fp32"):
                logits = self.model(embeddings, batch.numbers[own]).float()
            # Thinning the negatives raises the odds by a known factor. Put in here, it never enters the model.
            logits = logits - math.log(batch.negative_rate)
            loss = binary_cross_entropy_with_logits(logits, batch.labels[own], weights, reduction="sum")
            # Dividing by the full size keeps a day's short last batch from weighing as much as a whole one.
            share_of_step = scale / (settings.batch_size * settings.accumulate)
            (loss * share_of_step).backward()
            assert embeddings.grad is not None
            decay = (settings.embedding_l2 * share_of_step * weights)[:, None, None]
            torch.addcmul(embeddings.grad, embeddings.detach(), decay, out=gradient[own])
            self._figures[0] += loss.detach()
        return gradient

    @torch.no_grad()
    def logits(self, examples: Examples) -> np.ndarray:
        """Of a global batch, on every rank. Always in fp32, as in serving."""
        own, size = share(len(examples), self.ranks.rank, self.ranks.count)
        found, ours = torch.zeros(len(examples)), examples[own]
        pooled = self.sharded.pooled(self._send(ours, size))
        self.sharded.set_step(self.steps)  # fbgemm counts every forward pass as a step
        if len(ours):
            self.model.eval()
            found[own] = self.model(pooled[: len(ours)], torch.tensor(ours.dense, device=self.device)).cpu()
            self.model.train()
        return self.ranks.add_up(found).numpy()

    def require_finite(self) -> None:
        shards = [
            tensor for table in self.tables.values() for shard in table.shards for tensor in shard.tensors.values()
        ]
        ends = (end for tensor in (*self.model.parameters(), *shards) if tensor.numel() for end in tensor.aminmax())
        if not all(self.ranks.gather(all(end.isfinite() for end in ends))):
            raise Diverged(self.steps)
