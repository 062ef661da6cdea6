"""A model with its tables and optimizers, on one rank: takes steps and scores rows. Every rank makes the same calls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from features.runtime.errors import RecmillError
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import rank_slice, to_keyed_jagged
from trainer.config.pipeline import Pipeline
from trainer.data.rows import Rows
from trainer.distributed.ranks import Ranks
from trainer.distributed.transfers import Transfers
from trainer.embeddings.blocks import Block
from trainer.embeddings.oov_training import taught
from trainer.embeddings.parameter_server import Holders, ParameterServerTables
from trainer.embeddings.penalty import default_l2, penalty_shares
from trainer.embeddings.planning import TablePlan
from trainer.embeddings.preloaded import Preloaded
from trainer.embeddings.sharded import ShardedTables
from trainer.embeddings.shards import all_finite
from trainer.embeddings.table import RowMap, Table
from trainer.loop.base_rates import BaseRates
from trainer.loop.optimizers import DenseOptimizers
from trainer.loop.targets import Targets, target_columns
from trainer.loop.task_weights import TaskWeights
from trainer.models.base import ModelWithEncoder, RankingModel
from trainer.models.output_biases import OutputBias, find_output_biases

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE, LOSS_SCALE_STEPS = 2.0**16, 2000
FEWEST_FOR_NORMS = 16
"""With fewer rows, as a day's last batch may have, a batch norm uses its running statistics and leaves them be."""
Taught = TypeVar("Taught")


class Diverged(RecmillError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged at step {step}. Nothing of that was saved, and the last checkpoint stands. Lower the "
            "learning rates, set train.clip_norm, or give raw features with large values a normalizer, such as log1p."
        )


@dataclass(frozen=True)
class TrainBatch(Generic[Taught]):
    """This rank's share of a batch, with its ids on their way."""

    arrive: Callable[[], None]
    """To be called before the rest is used."""
    sent: Any
    numbers: Tensor
    targets: Taught
    bias_changes: np.ndarray | None = None
    """For each output, while a new model's base rates are being estimated."""
    l2_shares: Tensor | None = None
    """For a ranker, how much of the L2 each embedding bears. It broadcasts to [rows, slots, 1]."""


def _checked_loss(figures: Callable[[], list[float]], step: int, scale: float) -> float:
    loss, squares = figures()
    if not math.isfinite(loss) or (not math.isfinite(squares) and scale <= 1):
        raise Diverged(step)
    return loss


class TrainStep:
    def __init__(
        self, pipeline: Pipeline, model: RankingModel, plan: TablePlan, ranks: Ranks, holders: Holders | None = None
    ) -> None:
        self.settings, self.features, self.plan, self.ranks = pipeline.train, pipeline.data, plan, ranks
        self.tasks, self.weight, self.device = pipeline.tasks, pipeline.weight_column, ranks.device
        self.layout = model.front.layout
        self.task_weights = TaskWeights(self.tasks, pipeline.model.task_weights == "pareto", self.device)
        self.steps, self.loss_scale, self.transfers = 0, FIRST_LOSS_SCALE, Transfers(self.device)
        self.occasion: tuple[int, ...] = ()
        """Seeds what a batch draws, with its position: the seed, the first day under way, and the epoch."""
        self.sharded = (
            ParameterServerTables(self.features, plan, holders, ranks)
            if holders
            else ShardedTables(self.features, model.table_dim, self.settings, plan, self.device)
        )
        self.model = model.to(self.device)
        self.optimizers = DenseOptimizers(model, self.settings.dense_optimizer, self.settings.schedule)
        self.base_rates = BaseRates(self.tasks, self.weight, self._output_biases())
        with self.sharded.opened():
            self.tables = {name: self._table(name) for name in self.features.tables}
        self._fields_tables = [self.tables[self.features.table_of(name)] for name in self.layout.slot_counts]
        slots = np.array(list(self.layout.slot_counts.values()))
        frozen = [
            self.settings.table(name).frozen for name, own in self.layout.slot_names_by_table.items() for _ in own
        ]
        self._frozen = torch.tensor(np.flatnonzero(frozen), device=self.device)
        # All of a sequence's steps together bear as much L2 as one field.
        self._slot_shares = torch.tensor(1 / slots.repeat(slots), dtype=torch.float32, device=self.device)[:, None]
        self._norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        statistics = [own for norm in self._norms for own in norm.buffers() if own.is_floating_point()]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._learnt, self._statistics = [*weights, *statistics], statistics if ranks.count > 1 else []

        # One buffer has the dense gradients, and after them all else of a step, so one message adds them all up.
        sizes = [weight.numel() for weight in weights]
        others = [self.task_weights.products.numel(), sum(own.numel() for own in self._statistics), 1, 1]
        self._sums = torch.zeros(sum(sizes) + sum(others), device=self.device)
        self._gradients, self._products, self._means, self._loss, self._squares = self._sums.split(
            [sum(sizes), *others]
        )
        for weight, gradient in zip(weights, self._gradients.split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)

    def _output_biases(self) -> list[OutputBias]:
        return find_output_biases(self.model, self.device)

    def _table(self, name: str) -> Table:
        feature, file = self.features.features[self.features.tables[name][0]], self.settings.table(name).load
        return Table(
            name,
            Block(0, feature.table_rows or 0, 0, self.model.table_dim),
            self.sharded.shards[name],
            self.settings.seed,
            feature.zch.layout if feature.zch else None,
            self.ranks.gather if self.plan.tables[name].sharding in ("row_wise", "by_bucket") else None,
            Preloaded.read(file, feature, self.model.config.embedding_dim, f"train.tables.{name}.load")
            if file
            else None,
        )

    @property
    def maps(self) -> dict[str, RowMap]:
        return {name: table.map for name, table in self.tables.items() if table.map}

    @property
    def owners(self) -> dict[str, np.ndarray]:
        return {name: own.owners for name, own in self.maps.items()}

    def scoring_maps(self) -> dict[str, np.ndarray]:
        return {name: self.tables[name].scoring_map() for name in self.maps}

    @property
    def target_columns(self) -> list[str]:
        """Those that `prepare` needs beside the features."""
        return target_columns(self.tasks, self.weight)

    def move_to(self, maps: Mapping[str, RowMap]) -> None:
        with self.sharded.opened():
            for name, new in maps.items():
                self.tables[name].move_to(new)

    def prepare(self, rows: Rows, negative_rate: float) -> TrainBatch:
        """From a global batch, which every rank needs whole in order to tell an id's first event."""
        own, size = rank_slice(len(rows), self.ranks.rank, self.ranks.count)
        packed = taught(rows.packed, self._fields_tables).padded_slice(own, size).expand_steps(self.layout)
        others = rows.others if self.ranks.count == 1 else rows.others[own]
        with self.transfers.aside():
            targets = Targets.of(others, self.tasks, self.weight, negative_rate, self.transfers.upload)
            numbers = self.transfers.upload(packed.numbers[: len(targets)])
            l2_shares = self._l2_shares(rows.packed, own, targets)
            sent = self.sharded.send(to_keyed_jagged(packed, self.transfers.upload))
        arrive = self.transfers.hand_over(numbers, l2_shares, *targets.tensors, *sent)
        return TrainBatch(
            arrive, sent, numbers, targets, self.base_rates.observe(rows.others, negative_rate), l2_shares
        )

    @property
    def embedding_l2(self) -> float:
        """At this step."""
        if self.settings.embedding_l2 is None:
            return default_l2(
                self.steps * self.settings.batch_size * self.settings.accumulate, len(self.layout.slot_counts)
            )
        return self.settings.embedding_l2

    def _l2_shares(self, batch: PackedBatch, rows: slice | np.ndarray, targets: Targets) -> Tensor:
        """For this rank's `rows` of a global batch."""
        shares = targets.row_weights[:, None, None]
        if self.settings.embedding_l2 is None:
            of_slots = penalty_shares(batch)[rows].repeat(list(self.layout.slot_counts.values()), 1)
            shares = shares * self.transfers.upload(of_slots)[..., None]
        return shares * self._slot_shares if self.layout.stepped_id_features else shares

    def step(self, batch: TrainBatch) -> Callable[[], float]:
        """Trains on a batch. Gives what to call for the sum of its losses, which raises if training has diverged.

        The tables' backward pass is also their update. So the dense part goes first, on its own, and the gradient that
        it leaves for the tables is accumulated, clipped and checked like any other before they see it. Only fp16, which
        must know of an overflow at once, and Pareto's weights make the host wait for the device.
        """
        settings, sparse = self.settings, self.settings.sparse_optimizer
        batch.arrive()
        if batch.bias_changes is not None:
            self.base_rates.apply(batch.bias_changes)
        # First, as fbgemm notes the rate in the forward pass.
        self.sharded.set_rate(sparse.lr * (sparse.schedule or settings.schedule).at(self.steps))
        pooled = self.sharded.pooled(batch.sent)
        scale = self.loss_scale if settings.precision == "fp16" else 1
        self._sums.zero_()
        gradient = self._dense_backward(pooled.detach(), batch, scale)
        if len(self._frozen):
            gradient.index_fill_(1, self._frozen, 0)
        self._squares += torch.dot(gradient.view(-1), gradient.view(-1))
        self._add_up()
        self._squares += torch.dot(self._gradients, self._gradients)
        figures = self.transfers.download(self._sums[-2:])

        if scale <= 1 or math.isfinite(figures()[1]):
            self._rescale(gradient, scale)
            self.optimizers.step(self.steps)
        else:  # fp16 overflowed, and the batch is passed over
            self.loss_scale /= 2
            gradient.zero_()
        pooled.backward(gradient)
        self.sharded.finish_step()
        self.steps += 1
        if settings.precision == "fp16" and self.steps % LOSS_SCALE_STEPS == 0:
            self.loss_scale *= 2
        return partial(_checked_loss, figures, self.steps, scale)

    def _add_up(self) -> None:
        """Batch norms' running statistics become the ranks' mean, or each rank would score with a model of its own."""
        if self._statistics:
            self._means += torch.cat(self._statistics) / self.ranks.count
        self.ranks.add_up(self._sums)
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._means.split([len(own) for own in self._statistics]))
        if len(self._products):
            self.task_weights.update(self._products)

    def _rescale(self, of_tables: Tensor, scale: float) -> None:
        factor: Tensor | float = 1 / scale
        if self.settings.clip_norm:
            factor = (self.settings.clip_norm / (self._squares.sqrt() / scale + 1e-6)).clamp(max=1) / scale
        if self.settings.clip_norm or scale != 1 or self.ranks.count > 1:
            self._gradients *= factor
            of_tables *= factor * self.ranks.count  # torchrec takes the mean over the ranks

    def _seed_the_step(self) -> None:
        """So that a resumed run draws what an unbroken one does."""
        seed = (self.settings.seed * 1_000_003 + self.steps * 65_537 + self.ranks.rank) % 2**63
        torch.cuda.manual_seed(seed) if self.device.type == "cuda" else torch.default_generator.manual_seed(seed)

    def _at_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, PRECISIONS[self.settings.precision], self.settings.precision != "fp32")

    def _dense_backward(self, pooled: Tensor, batch: TrainBatch, scale: float) -> Tensor:
        """Gives the gradient of the pooled embeddings. The rows that only pad them never reach the model."""
        settings, rows, parts, front = self.settings, len(batch.targets), [], self.model.front
        assert batch.l2_shares is not None
        self._seed_the_step()
        size = max(1, -(-rows // settings.accumulate))
        for own in (slice(start, min(start + size, rows)) for start in range(0, rows, size)):
            embeddings, targets = pooled[own].requires_grad_(), batch.targets[own]
            for norm in self._norms:
                norm.train(len(targets) >= FEWEST_FOR_NORMS)
            with self._at_precision():
                vectors, numbers = front(embeddings, batch.numbers[own])
                losses = self.model.losses(vectors, numbers, targets)
            if len(self._products):
                self._products += self.task_weights.products_of(losses, embeddings)
            loss = losses @ self.task_weights.values
            penalised = loss + front.gates.penalty() * targets.row_weights.sum() if front.gates else loss
            # Dividing by the full size keeps a day's short last batch from weighing as much as a whole one.
            share_of_step = scale / (settings.batch_size * settings.accumulate)
            (penalised * share_of_step).backward()
            gradient = torch.zeros_like(embeddings) if embeddings.grad is None else embeddings.grad
            if l2 := self.embedding_l2:
                gradient.addcmul_(embeddings.detach(), l2 * share_of_step * batch.l2_shares[own])
            parts.append(gradient)
            self._loss += loss.detach()
        parts += [torch.zeros_like(pooled[rows:])] * (rows < len(pooled))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def outputs(self, batch: PackedBatch) -> np.ndarray:
        """Of a global batch, on every rank. Always in fp32, as in serving."""
        own, size = rank_slice(len(batch), self.ranks.rank, self.ranks.count)
        found, ours = torch.zeros(len(batch), self.tasks.width), batch.padded_slice(own, size).expand_steps(self.layout)
        pooled = self.sharded.pooled(self.sharded.send(to_keyed_jagged(ours, self.transfers.upload)))
        self.sharded.set_step(self.steps)  # fbgemm counts every forward pass as a step
        if rows := own.stop - own.start:
            found[own] = (
                ModelWithEncoder(self.model).eval()(pooled[:rows], self.transfers.upload(ours.numbers[:rows])).cpu()
            )
            self.model.train()
        return self.ranks.add_up(found).numpy()

    def require_finite(self) -> None:
        shards = (shard for table in self.tables.values() for shard in table.shards)
        finite = all_finite(self._learnt) and all(shard.is_finite() for shard in shards)
        if not all(self.ranks.gather(finite)):
            raise Diverged(self.steps)
