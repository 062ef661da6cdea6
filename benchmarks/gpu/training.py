"""The trainer's own steps on simulated batches: on the device against the CPU, and timed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any

import fbgemm_gpu
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from benchmarks.gpu.findings import Finding, compared, guarded
from benchmarks.gpu.measuring import kernel_seconds, median_seconds, relative_error, waits
from benchmarks.gpu.simulated import LABELS, Simulator, pipeline_of
from features.config.pipeline import MULTI_TASK_TYPES
from features.runtime.allocator import keep_freed_blocks
from trainer.config.pipeline import Pipeline
from trainer.data.batches import RowBatch
from trainer.distributed.process_group import join_ranks
from trainer.embeddings.buckets import plan_buckets
from trainer.embeddings.parameter_server import RankHolders
from trainer.embeddings.planning import plan_tables
from trainer.embeddings.table import RowMap
from trainer.families.next_item import NEXT_ITEM
from trainer.families.registry import MODEL_CLASSES, TIMELINE_TYPES
from trainer.objectives.retrieval.base import EpochItems, RetrievalObjective
from trainer.planning.plan import new_model
from trainer.retrieval.catalogue import Catalogue
from trainer.retrieval.negatives import NegativeSampler
from trainer.step.devices import machine_of
from trainer.step.train_step import TrainStep

CPU = torch.device("cpu")
TIMED_TYPES = ("dlrm", "dlrm_hstu", "hstu", "sasrec")
TOLERANCES = {"fp32": 1e-3, "bf16": 0.15}
"""The reference is always in fp32. bf16 has 8 bits, and a ReLU near 0 can turn a whole term of a gradient on or off."""
SGD = {"dense_optimizer": {"type": "sgd", "lr": 0.05}, "sparse_optimizer": {"type": "sgd", "lr": 0.5}}
"""Adam and Adagrad would scale a gradient that is only rounding up to a full step."""
DLRM_V4 = {"embedding_dim": 512, "width": 512, "layers": 3, "heads": 4, "token_hidden": [256], "hidden": [512]}


@contextmanager
def train_step_for(pipeline: Pipeline, data: Simulator, device: torch.device, in_files: bool) -> Iterator[TrainStep]:
    """Yields a `TrainStep` as a training job makes it, on one rank."""
    with join_ranks(device) as ranks, tempfile.TemporaryDirectory() as folder:
        settings = pipeline.train.model_copy(update={"table_files": folder if in_files else None})
        pipeline = replace(pipeline, train=settings)
        model, planner = new_model(pipeline), plan_buckets if in_files else plan_tables
        plan = planner(pipeline.data, model.table_dim, settings, machine_of(ranks))
        holders = RankHolders(plan, model.table_dim, settings, ranks) if in_files else None
        train_step = TrainStep(pipeline, model, plan, ranks, holders)
        tables, objective = train_step.tables, train_step.objective
        layouts = {table: spec.layout for table, spec in pipeline.data.zch_tables().items()}
        tables.move_to({table: RowMap(layouts[table], owners, "simulated") for table, owners in data.maps.items()})
        objective.epoch_seed = (0, 0, 0)
        if pipeline.retrieval and isinstance(objective, RetrievalObjective):  # there is no store to read items from
            keys, counts = data.keys["item"], np.ones(len(data.keys["item"]), np.int64)
            catalogue = Catalogue(keys, counts, pa.table({}), {"item__key": pa.array(keys)})
            inputs = objective.towers.read_side("item", catalogue.stored, tables.owners, len(keys))
            sampler = NegativeSampler(pipeline.retrieval.negatives, counts, counts, None)
            objective.items = EpochItems(catalogue, inputs, sampler, None)
        yield train_step


def lacks_cuda_fbgemm(device: torch.device) -> bool:
    return device.type == "cuda" and getattr(fbgemm_gpu, "__variant__", "") == "cpu"


NO_CUDA_FBGEMM = Finding("skipped", "all", "needs fbgemm's CUDA build, and the CPU build is installed")


def agreement(device: torch.device, in_files: bool) -> Iterator[Finding]:
    """Every model but `tdm`, whose tree the training loop builds. On a CPU, only those that are timed."""
    if lacks_cuda_fbgemm(device) and not in_files:
        yield NO_CUDA_FBGEMM
        return
    for kind in [kind for kind in MODEL_CLASSES if kind != "tdm"] if device.type == "cuda" else TIMED_TYPES:
        yield from guarded(kind, _agreement_of(kind, device, in_files))


def _agreement_of(kind: str, device: torch.device, in_files: bool) -> Iterator[Finding]:
    model: dict[str, Any] = {"type": kind, "dropout": 0}
    if kind in MULTI_TASK_TYPES:
        model["tasks"] = list(LABELS)
    if kind == "dlrm_hstu":
        model |= {"layer_dropout": 0, "width": 64, "semi_local": {"window": 40}, "recompute": True}
        model["truncation"] = {"after": 1, "events": 70}
    size, events = (8, 150) if kind in TIMELINE_TYPES else (64, 6 if kind in ("din", "mind") else 0)
    pipelines = {
        precision: pipeline_of(model, SGD | {"batch_size": size, "precision": precision}, 256, events=events)
        for precision in (TOLERANCES if kind in TIMED_TYPES else ["fp32"])
    }
    data = Simulator(pipelines["fp32"])
    batches = [data.batch(size, full=False) for _ in range(3)]
    with train_step_for(pipelines["fp32"], data, CPU, in_files) as train_step:
        expected = _trained(train_step, batches)
    for precision, pipeline in pipelines.items():
        with train_step_for(pipeline, data, device, in_files) as train_step:
            found = _trained(train_step, batches)
        errors = {what: relative_error(found[what], expected[what]) for what in expected}
        yield compared(f"{kind}, {precision}", errors, TOLERANCES[precision])


def _trained(train_step: TrainStep, batches: list[RowBatch]) -> dict[str, Tensor]:
    """The losses, how far the weights have moved, and then the first batch's scores or users' vectors."""
    before = _weights(train_step)
    losses = torch.tensor([train_step.step(train_step.objective.prepare(rows, 1))() for rows in batches])
    updates = {f"{part} update": weights - before[part] for part, weights in _weights(train_step).items()}
    if isinstance(train_step.objective, RetrievalObjective):
        users = train_step.objective.towers.side_of("user", batches[0].packed.unpack())
        with train_step.evaluation_mode() as model:
            outputs = model.tower_vectors("user", users)
    else:
        outputs = torch.from_numpy(train_step.outputs(batches[0].packed))
    return {"losses": losses, **updates, "outputs": outputs}


def _weights(train_step: TrainStep) -> dict[str, Tensor]:
    vectors = []
    with train_step.tables.sharded.opened():
        for table in train_step.tables.values():
            table.touch(rows := np.arange(table.whole.rows))
            vectors += [shard.take(rows)["weight"].cpu() for shard in table.shards]
    dense = torch.nn.utils.parameters_to_vector(train_step.model.parameters())
    return {"dense": dense.detach().cpu(), "tables'": torch.cat(vectors)}


def speed(device: torch.device, in_files: bool) -> Iterator[Finding]:
    if lacks_cuda_fbgemm(device) and not in_files:
        yield NO_CUDA_FBGEMM
        return
    keep_freed_blocks()
    for name, pipeline in workloads(device).items():
        yield from guarded(name, _speed_of(name, pipeline, device, in_files))


def workloads(device: torch.device) -> dict[str, Pipeline]:
    """On a CPU they are only large enough to show that they run."""
    on_gpu = device.type == "cuda"
    rows, sequences, events, runs, table_rows = (4096, 32, 4086, 128, 2**17) if on_gpu else (64, 2, 20, 2, 256)
    ranker = {"type": "dlrm_hstu"} | (DLRM_V4 if on_gpu else {})
    found = {
        f"dlrm, fp32, {rows:,} rows of 26 ids and 13 numbers": pipeline_of(
            {"type": "dlrm"}, {"batch_size": rows}, table_rows, fields=26, numbers=13
        ),
        f"dlrm_hstu, bf16, {sequences} rows of {events:,} events": pipeline_of(
            ranker, {"batch_size": sequences, "precision": "bf16"}, table_rows // 8, fields=4, events=events
        ),
    }
    for kind in NEXT_ITEM.models:
        found[f"{kind}, fp32, {runs} sequences of 200 events"] = pipeline_of(
            {"type": kind}, {"batch_size": runs}, table_rows // 8, fields=2, numbers=0, events=200
        )
    return found


class Steps:
    """Calling it takes a step in the training loop's order: the next batch is prepared first, and losses read late."""

    def __init__(self, train_step: TrainStep, batches: list[RowBatch]) -> None:
        self.train_step, self.batches = train_step, cycle(batches)
        self.unread = train_step.step(train_step.objective.prepare(next(self.batches), 1))
        self.ready = train_step.objective.prepare(next(self.batches), 1)

    def __call__(self) -> None:
        current, self.ready = self.ready, self.train_step.objective.prepare(next(self.batches), 1)
        earlier_loss, self.unread = self.unread, self.train_step.step(current)
        earlier_loss()


def _speed_of(name: str, pipeline: Pipeline, device: torch.device, in_files: bool) -> Iterator[Finding]:
    data, on_gpu = Simulator(pipeline), device.type == "cuda"
    batches = [data.batch(pipeline.train.batch_size, full=True) for _ in range(8 if on_gpu else 1)]
    with train_step_for(pipeline, data, device, in_files) as train_step:
        step = Steps(train_step, batches)
        seconds = median_seconds(step, device, len(batches))
        detail = f"{seconds * 1e3:.1f} ms a step, {len(batches[0]) / seconds:,.0f} rows a second"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
            waited = ", ".join(f"{count} in {file}" for file, count in waits(step).items()) or "none"
            detail += f"; kernels {kernel_seconds(step, 4) * 1e3:.1f} ms; waits: {waited}"
            detail += f"; peak memory {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB"
    yield Finding("measured", name, detail)
