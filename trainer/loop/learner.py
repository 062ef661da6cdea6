"""A model with its tables and optimizers, on one rank: takes steps and scores rows. Every rank makes the same calls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from features.errors import RecmillError
from trainer.data.batches import jagged, share
from trainer.data.columns import sample_weights
from trainer.data.packed import Packed
from trainer.data.rows import Rows
from trainer.embeddings.blocks import Block
from trainer.embeddings.planning import TablePlan
from trainer.embeddings.preloaded import Preloaded
from trainer.embeddings.sharded import ShardedTables
from trainer.embeddings.table import RowMap, Table
from trainer.embeddings.teaching import taught
from trainer.examples import binary_labels
from trainer.loop.optimizers import DenseOptimizers
from trainer.loop.ranks import Ranks
from trainer.loop.transfers import Transfers
from trainer.models.base import RankingModel
from trainer.settings import Pipeline

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE, LOSS_SCALE_STEPS = 2.0**16, 2000


class Diverged(RecmillError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged at step {step}. Nothing of that was saved, and the last checkpoint stands. Lower the "
            "learning rates, set train.clip_norm, or give raw features with large values a normalizer, such as log1p."
        )


@dataclass(frozen=True)
class Prepared:
    """This rank's share of a batch, with its ids on their way."""

    arrive: Callable[[], None]
    """To be called before the rest is used."""
    sent: Any
    numbers: Tensor
    labels: Tensor
    weights: Tensor
    negative_rate: float


def _checked_loss(figures: Callable[[], list[float]], step: int, scale: float) -> float:
    loss, squares = figures()
    if not math.isfinite(loss) or (not math.isfinite(squares) and scale <= 1):
        raise Diverged(step)
    return loss


class Learner:
    def __init__(self, pipeline: Pipeline, model: RankingModel, plan: TablePlan, ranks: Ranks) -> None:
        self.settings, self.features, self.plan, self.ranks = pipeline.train, pipeline.data, plan, ranks
        self.label, self.weight, self.device = pipeline.label, pipeline.weight_column, ranks.device
        self.steps, self.loss_scale, self.transfers = 0, FIRST_LOSS_SCALE, Transfers(self.device)
        self.sharded = ShardedTables(self.features, model.table_dim, self.settings, plan, self.device)
        self.model = model.to(self.device)
        self.optimizers = DenseOptimizers(model, self.settings.dense_optimizer, self.settings.schedule)
        with self.sharded.opened():
            self.tables = {name: self._table(name) for name in self.features.tables}
        frozen = [self.settings.table(self.features.table_of(name)).frozen for name in self.sharded.fields]
        self._frozen = torch.tensor(np.flatnonzero(frozen), device=self.device)
        self._fields_tables = [self.tables[self.features.table_of(name)] for name in self.sharded.fields]

        # One buffer has the dense gradients, and after them the figures of a step, so one message adds them all up.
        sizes = [weight.numel() for weight in model.parameters()]
        self._sums = torch.zeros(sum(sizes) + 2, device=self.device)
        self._gradients, self._loss, self._squares = self._sums.split([sum(sizes), 1, 1])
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
        own, size = share(len(rows), self.ranks.rank, self.ranks.count)
        packed = taught(rows.packed, self._fields_tables).share(own, size)
        arrays = binary_labels(rows.others, self.label)[own], sample_weights(rows.others, self.weight)[own]
        with self.transfers.aside():
            numbers, labels, weights = map(self.transfers.upload, (packed.dense[: len(arrays[0])], *arrays))
            sent = self.sharded.send(jagged(packed, self.transfers.upload))
        arrive = self.transfers.hand_over(numbers, labels, weights, *sent)
        return Prepared(arrive, sent, numbers, labels, weights, negative_rate)

    def step(self, batch: Prepared) -> Callable[[], float]:
        """Trains on a batch. Gives what to call for the sum of its log losses, which raises if training has diverged.

        The tables' backward pass is also their update. So the dense part goes first, on its own, and the gradient that
        it leaves for the tables is accumulated, clipped and checked like any other before they see it. Only fp16, which
        must know of an overflow at once, makes the host wait for the device.
        """
        settings, sparse = self.settings, self.settings.sparse_optimizer
        batch.arrive()
        # First, as fbgemm notes the rate in the forward pass.
        self.sharded.set_rate(sparse.lr * (sparse.schedule or settings.schedule).at(self.steps))
        pooled = self.sharded.pooled(batch.sent)
        scale = self.loss_scale if settings.precision == "fp16" else 1
        self._sums.zero_()
        gradient = self._dense_backward(pooled.detach(), batch, scale)
        if len(self._frozen):
            gradient.index_fill_(1, self._frozen, 0)
        self._squares += torch.dot(gradient.view(-1), gradient.view(-1))
        self.ranks.add_up(self._sums)
        self._squares += torch.dot(self._gradients, self._gradients)
        figures = self.transfers.download(self._sums[-2:])

        if scale <= 1 or math.isfinite(figures()[1]):
            self._rescale(gradient, scale)
            self.optimizers.step(self.steps)
        else:  # fp16 overflowed, and the batch is passed over
            self.loss_scale /= 2
            gradient.zero_()
        pooled.backward(gradient)
        self.sharded.update_replicated()
        self.steps += 1
        if settings.precision == "fp16" and self.steps % LOSS_SCALE_STEPS == 0:
            self.loss_scale *= 2
        return partial(_checked_loss, figures, self.steps, scale)

    def _rescale(self, of_tables: Tensor, scale: float) -> None:
        factor: Tensor | float = 1 / scale
        if self.settings.clip_norm:
            factor = (self.settings.clip_norm / (self._squares.sqrt() / scale + 1e-6)).clamp(max=1) / scale
        if self.settings.clip_norm or scale != 1 or self.ranks.count > 1:
            self._gradients *= factor
            of_tables *= factor * self.ranks.count  # torchrec takes the mean over the ranks

    def _dense_backward(self, pooled: Tensor, batch: Prepared, scale: float) -> Tensor:
        """Gives the gradient of the pooled embeddings. The rows that only pad them never reach the model."""
        settings, rows, parts = self.settings, len(batch.labels), []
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
            if settings.embedding_l2:
                decay = (settings.embedding_l2 * share_of_step * weights)[:, None, None]
                embeddings.grad.addcmul_(embeddings.detach(), decay)
            parts.append(embeddings.grad)
            self._loss += loss.detach()
        parts += [torch.zeros_like(pooled[rows:])] * (rows < len(pooled))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def logits(self, batch: Packed) -> np.ndarray:
        """Of a global batch, on every rank. Always in fp32, as in serving."""
        own, size = share(len(batch), self.ranks.rank, self.ranks.count)
        found, ours, upload = torch.zeros(len(batch)), batch.share(own, size), self.transfers.upload
        pooled = self.sharded.pooled(self.sharded.send(jagged(ours, upload)))
        self.sharded.set_step(self.steps)  # fbgemm counts every forward pass as a step
        if rows := own.stop - own.start:
            self.model.eval()
            found[own] = self.model(pooled[:rows], upload(ours.dense[:rows])).cpu()
            self.model.train()
        return self.ranks.add_up(found).numpy()

    def require_finite(self) -> None:
        shards = [
            tensor for table in self.tables.values() for shard in table.shards for tensor in shard.tensors.values()
        ]
        ends = (end for tensor in (*self.model.parameters(), *shards) if tensor.numel() for end in tensor.aminmax())
        if not all(self.ranks.gather(all(end.isfinite() for end in ends))):
            raise Diverged(self.steps)
