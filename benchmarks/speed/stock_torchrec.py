"""recmill's DLRM, with its optimizers, first weights and penalty, from stock torchrec modules and on the same files."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torchrec
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DenseArch, InteractionArch, OverArch
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from benchmarks.speed.columns import BATCH, BOTTOM, DAY, DIM, EMBEDDING_L2, IDS, NEXT_DAY, NUMBERS, TABLE_ROWS, TOP
from benchmarks.speed.reading import files_of
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.shards import INITIAL_DEVIATION

EVICTION_STEPS = 5
DEFAULTS = TrainSpec()


class Network(nn.Module):
    def __init__(self, zch: bool, device: torch.device) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(rows, DIM, name, feature_names=[name], init_fn=_first_vectors)
            for name, rows in TABLE_ROWS.items()
        ]
        self.bags: Any = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        options = {"lr": DEFAULTS.sparse_optimizer.lr, "eps": 1e-8}
        _apply_optimizer_in_backward(torch.optim.Adagrad, self.bags.parameters(), options)
        if zch:
            maps = {
                name: MCHManagedCollisionModule(rows, device, DistanceLFU_EvictionPolicy(), EVICTION_STEPS)
                for name, rows in TABLE_ROWS.items()
            }
            self.bags = ManagedCollisionEmbeddingBagCollection(self.bags, ManagedCollisionCollection(maps, tables))
        self.zch, vectors = zch, len(IDS) + 1
        self.bottom = DenseArch(len(NUMBERS), [*BOTTOM, DIM])
        self.interaction = InteractionArch(len(IDS))
        self.top = OverArch(vectors * DIM + vectors * (vectors - 1) // 2, [*TOP, 1])

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pooled = self.bags(batch.sparse_features)
        flat = (pooled[0] if self.zch else pooled).values()
        dots = self.interaction(self.bottom(batch.dense_features), flat.view(len(flat), -1, DIM))
        logits = self.top(torch.cat([dots, flat], 1)).squeeze(1)
        penalty = EMBEDDING_L2 / 2 * flat.square().sum()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        return (loss + penalty) / BATCH, logits.detach()


def _first_vectors(weight: Tensor) -> Tensor:
    return nn.init.normal_(weight, std=INITIAL_DEVIATION)


def _batches(files: list[Path], zch: bool, pinned: bool) -> Iterator[Batch]:
    """With managed collisions it reads the ids' keys, and else their rows."""
    ids = [f"{name}__key" if zch else name for name in IDS]
    for file in files:
        for rows in pq.ParquetFile(file).iter_batches(16 * BATCH, columns=["click", *NUMBERS, *ids]):
            values = np.stack([rows[name].to_numpy() for name in ids])
            numbers, labels = np.stack([rows[name].to_numpy() for name in NUMBERS], 1), np.array(rows["click"])
            for own in (slice(start, start + BATCH) for start in range(0, len(rows), BATCH)):
                flat, size = torch.from_numpy(values[:, own].flatten()), len(labels[own])
                sparse = torchrec.KeyedJaggedTensor(
                    list(IDS), flat, lengths=torch.ones(len(flat), dtype=torch.int32), length_per_key=[size] * len(IDS)
                )
                batch = Batch(torch.from_numpy(numbers[own]), sparse, torch.from_numpy(labels[own]))
                yield batch.pin_memory() if pinned else batch


def train(_: Path, pipeline: Path, zch: bool, device: str) -> dict[str, float]:
    """The time is that of the loop, from the first read to the last step."""
    place, on_gpu = torch.device(device, 0) if device == "cuda" else torch.device(device), device == "cuda"
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    # Left to itself, the planner gives small tables a second, unfused kernel. Managed collisions need shards of rows.
    network = Network(zch, place)
    fused = row_wise(compute_kernel="fused") if zch else table_wise(0, compute_kernel="fused")
    shards = construct_module_sharding_plan(network.bags, dict.fromkeys(IDS, fused), device_type=device)
    plan = ShardingPlan({"bags": shards})
    model = DistributedModelParallel(network, device=place, plan=plan)
    dense = [*model.module.bottom.parameters(), *model.module.top.parameters()]
    optimizer = torch.optim.Adam(dense, DEFAULTS.dense_optimizer.lr)

    began, batches = time.perf_counter(), _batches(files_of(pipeline, DAY), zch, on_gpu)
    if on_gpu:
        steps = TrainPipelineSparseDist(model, optimizer, place)
        with suppress(StopIteration):
            while True:
                steps.progress(batches)
        torch.cuda.synchronize()
    for batch in batches:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
    seconds = time.perf_counter() - began

    with torch.no_grad():
        if on_gpu:
            steps.detach()
        model.eval()
        held_out = list(_batches(files_of(pipeline, NEXT_DAY), zch, False))
        logits = torch.cat([model(batch.to(place))[1].cpu() for batch in held_out])
    return {"seconds": seconds, "auc": roc_auc_score(torch.cat([batch.labels for batch in held_out]), logits)}
