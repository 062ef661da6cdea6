"""Some blocks of the tables, in fbgemm with its fused optimizer, for whoever asks for rows and sends gradients."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from features.columns.arrays import split_by_group
from features.columns.ragged import lengths_to_offsets
from trainer.config.sections.optimizers import BY_ROW
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.blocks import Block
from trainer.embeddings.files import FileShard, TableFiles
from trainer.embeddings.shards import Shard

FUSED = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "lamb": EmbOptimType.LAMB,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
    "lars_sgd": EmbOptimType.LARS_SGD,
}
EPSILON = 1e-8
KERNEL_VALUES = 2**30 - 1
"""Past 4 GiB in one module, fbgemm 1.8's row-wise Adagrad updates the wrong rows. So each has less."""


class EmbeddingShardStore:
    """Its blocks, of whole rows, lie end to end. A row's number in that order is its place."""

    def __init__(self, blocks: Mapping[str, Block], dim: int, settings: TrainSpec) -> None:
        self.dim, self._starts = dim, lengths_to_offsets(np.array([block.rows for block in blocks.values()], np.int64))
        rows, dtype = int(self._starts[-1]), torch.float16 if settings.table_precision == "fp16" else torch.float32
        self.files = TableFiles(settings.table_files) if settings.table_files and rows else None
        self._touched = np.zeros(rows if self.files else 0, bool)

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            if self.files:
                return self.files.zeros(rows, int(np.prod(shape)), dtype).view(rows, *shape)
            return torch.zeros(rows, *shape, dtype=dtype)

        tensors = {"weight": zeros((dim,), dtype)}
        for name, kind in settings.sparse_optimizer.state.items():
            tensors[name] = zeros(() if kind == BY_ROW else (dim,), torch.float32)
        self._weight, self._kernel_rows = tensors["weight"], KERNEL_VALUES // dim
        self._kernels = [
            _kernel({name: own[first : first + self._kernel_rows] for name, own in tensors.items()}, settings)
            for first in range(0, rows, self._kernel_rows)
        ]
        self.shards: dict[str, Shard] = {}
        for (name, block), first in zip(blocks.items(), self._starts.tolist(), strict=False):
            own = {part: tensor[first : first + block.rows] for part, tensor in tensors.items()}
            marks = self._touched[first : first + block.rows]
            self.shards[name] = FileShard(block, own, marks, self.files) if self.files else Shard(block, own)

    def read(self, places: np.ndarray, training: bool) -> Tensor:
        """In files, training starts a row that it has not touched before, and scoring finds zeros there."""
        if self.files and (fresh := ~self._touched[places]).any():
            if not training:
                vectors = torch.zeros(len(places), self.dim)
                vectors[~fresh] = self.read(places[~fresh], False)
                return vectors
            self._touch(np.unique(places[fresh]))
        return self._weight.index_select(0, torch.from_numpy(places)).float()

    def update(self, places: np.ndarray, gradients: Tensor, rate: float) -> None:
        """The gradients of a place that comes several times are added up first."""
        parts: Sequence[tuple[int, np.ndarray | slice]] = [(0, slice(None))] * bool(len(places))
        if len(self._kernels) > 1:
            parts = list(split_by_group(np.arange(len(places)), places // self._kernel_rows))
        for number, own in parts:
            kernel, rows = self._kernels[number], torch.from_numpy(places[own] - number * self._kernel_rows)
            kernel.set_learning_rate(rate)
            with torch.enable_grad():
                kernel(rows, torch.arange(len(rows) + 1)).backward(gradients[own].contiguous())

    @property
    def disk_bytes(self) -> int:
        return self.files.disk_bytes if self.files else 0

    def _touch(self, places: np.ndarray) -> None:
        shards = list(self.shards.values())
        for number, own in split_by_group(places, np.searchsorted(self._starts, places, "right") - 1):
            shards[number].touch(own - self._starts[number] + shards[number].block.row)


def _kernel(tensors: Mapping[str, Tensor], settings: TrainSpec) -> SplitTableBatchedEmbeddingBagsCodegen:
    (rows, dim), half = tensors["weight"].shape, settings.table_precision == "fp16"
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=FUSED[settings.sparse_optimizer.type],
        eps=EPSILON,
        weights_precision=SparseType.FP16 if half else SparseType.FP32,
        stochastic_rounding=False,
        bounds_check_mode=BoundsCheckMode.NONE,
        device=torch.device("cpu"),
        preallocated_host_buffers={name.replace("weight", "weights"): own.view(-1) for name, own in tensors.items()},
    )
