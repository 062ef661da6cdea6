"""The tables under torchrec's `DistributedModelParallel`, with the sparse optimizer fused into fbgemm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from features.config.feature_set import FeatureSet
from trainer.batch.input_layout import InputLayout
from trainer.config.sections.optimizers import BY_ROW
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.blocks import Block
from trainer.embeddings.planning import Sharder, TablePlan, bags_of
from trainer.embeddings.shard_store import EPSILON, FUSED
from trainer.embeddings.shards import Shard
from trainer.kernels.dispatch import MIN_KERNEL_ROWS
from trainer.kernels.embedding_bags import AdagradBags


class ShardedTables:
    """Every bag is a weighted sum: torchrec's mean is wrong where a bag's rows lie on several ranks."""

    def __init__(
        self, features: FeatureSet, dim: int, settings: TrainSpec, plan: TablePlan, device: torch.device
    ) -> None:
        optimizer, self.dim = settings.sparse_optimizer, dim
        self.fields = InputLayout(features).all_slot_names
        # Stochastic rounding draws from a generator that no checkpoint can hold.
        fused = {"optimizer": FUSED[optimizer.type], "learning_rate": optimizer.lr, "eps": EPSILON}
        # The reader has checked every id against its table.
        fused |= {"bounds_check_mode": BoundsCheckMode.NONE} if device.type == "cpu" else {}
        sharder = Sharder(fused_params=fused | {"stochastic_rounding": device.type == "cuda"})
        network = nn.ModuleDict({"bags": bags_of(features, dim, settings)})
        self.module = DistributedModelParallel(
            network, device=device, plan=plan.torchrec, sharders=[sharder], init_data_parallel=False
        )
        self.bags, self.lr = self.module.module["bags"], optimizer.lr
        self.shards: dict[str, list[Shard]] = {name: [] for name in features.tables}
        """This rank's, as views of the kernels' own memory."""
        self._fused, self._replicated = list[Any](), list[tuple[Tensor, dict[str, Tensor]]]()
        self._cached = any(own.cached for own in plan.tables.values())

        self._order: Tensor | None = None
        kernels = [each for lookup in self.bags._lookups for each in getattr(lookup, "module", lookup)._emb_modules]
        for kernel in kernels:
            tables, weights = kernel.config.embedding_tables, kernel.emb_module.split_embedding_weights()
            if is_fused := hasattr(kernel.emb_module, "set_learning_rate"):
                self._fused.append(kernel.emb_module)
                states = kernel.emb_module.split_optimizer_states() or [()] * len(tables)
            else:
                states = [
                    [own.new_zeros(own.shape[:1] if kind == BY_ROW else own.shape) for kind in optimizer.state.values()]
                    for own in weights
                ]
            for table, weight, state in zip(tables, weights, states, strict=True):
                tensors = {"weight": weight.detach()} | dict(zip(optimizer.state, state, strict=True))
                row, column = table.local_metadata.shard_offsets if is_fused else (0, 0)
                if len(weight):
                    block = Block(row, len(weight), column, weight.shape[1])
                    self.shards[list(self.shards)[int(table.name[1:])]].append(Shard(block, tensors))
                if not is_fused:
                    self._replicated.append((kernel.emb_module.weights, tensors))
        # On one rank torchrec's exchanges would only copy the ids and the vectors.
        alone = plan.machine.ranks == len(kernels) == len(self._fused) == 1
        self._only_kernel = self._fused[0] if alone and kernels[0].config.feature_names() == self.fields else None
        usual = (device.type, optimizer.type, settings.table_precision) == ("cpu", "adagrad", "fp32")
        self._adagrad = AdagradBags(self._only_kernel, EPSILON) if self._only_kernel and usual else None

    def send(self, ids: KeyedJaggedTensor) -> tuple[Any, ...]:
        """Takes the ids to the ranks that hold their rows."""
        if self._only_kernel:
            return (ids,)
        context = self.bags.create_context()
        return context, self.bags.input_dist(context, ids).wait().wait()

    def pooled(self, sent: tuple[Any, ...]) -> Tensor:
        """[batch, fields, dim]. Its backward pass updates the fused tables, with the mean of the ranks' gradients."""
        if self._only_kernel:
            (ids,) = sent
            if self._adagrad and ids.stride() >= MIN_KERNEL_ROWS and torch.is_grad_enabled():
                return self._adagrad.pooled(ids.values(), ids.offsets(), ids.weights_or_none(), self.lr)
            return self._only_kernel(ids.values(), ids.offsets(), ids.weights_or_none()).unflatten(1, (-1, self.dim))
        found = self.bags.compute_and_output_dist(*sent).wait()
        values = found.values().unflatten(1, (-1, self.dim))
        if found.keys() == self.fields:
            return values
        if self._order is None:
            self._order = torch.tensor(list(map(found.keys().index, self.fields)), device=values.device)
        return values.index_select(1, self._order)

    def set_rate(self, lr: float) -> None:
        for kernel in self._fused if lr != self.lr else ():
            kernel.set_learning_rate(lr)
        self.lr = lr

    def set_step(self, step: int) -> None:
        """Adam's and LAMB's corrections depend on it."""
        for kernel in self._fused:
            kernel.iter.fill_(step)
            kernel.iter_cpu.fill_(step)

    @torch.no_grad()
    def finish_step(self) -> None:
        """Updates replicated tables, by the kernels' formulas and with the same state, so their sharding can change."""
        for parameter, tensors in self._replicated:
            weight, squares = tensors["weight"], tensors.get("momentum1")
            assert parameter.grad is not None
            start = weight.storage_offset() - parameter.storage_offset()
            gradient = parameter.grad[start : start + weight.numel()].view_as(weight)
            if squares is not None:
                squares += gradient.square() if squares.dim() == 2 else gradient.square().mean(1)
                gradient = gradient / (squares.sqrt() + EPSILON).view(len(weight), -1)
            weight.sub_(gradient, alpha=self.lr)
        for parameter, _ in self._replicated:
            parameter.grad = None

    def settle(self) -> None:
        """No update is ever under way between steps."""

    def figures(self) -> dict[str, float]:
        return {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For reading or writing the shards, of which a cached table has newer rows in its cache."""
        for kernel in self._fused if self._cached else ():
            kernel.flush()
        yield
        for kernel in self._fused if self._cached else ():
            kernel.reset_cache_states()
