"""AUC under the default penalty on embeddings, beside `embedding_l2` of 0, 0.01 and 0.1.

    python -m benchmarks.embedding_l2 DATA [NAME ...] [--validation] [--l2 default 0 0.01 0.1] [--work build/bench]

DATA is as for quality.py, and the simulated rows are the speed benchmark's. Each store is built once, in the work
folder, and models are trained without checkpoints, exports or MLflow. With --validation the test rows are left out and
the last of the other rows are scored: that is the one to choose a rule on.
"""

import argparse
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import quality
from benchmarks.speed.columns import DAY, MIN_COUNT, sections
from benchmarks.speed.simulated import HELD_OUT, Simulated
from features.columns.days import Days
from features.runtime.allocator import keep_freed_blocks
from features.store.store import Store
from recmill.api import commands
from trainer.checkpoint.stored_maps import StoredMaps
from trainer.config.pipeline import Pipeline
from trainer.data.dataset import StoreDataset
from trainer.distributed.process_group import join_ranks
from trainer.distributed.ranks import Ranks
from trainer.embeddings.planning import plan_tables
from trainer.evaluation.base import EvalData, MetricRequest
from trainer.evaluation.evaluate import evaluate
from trainer.planning.plan import new_model, plan_training
from trainer.planning.start import StartOptions
from trainer.step.devices import machine_of
from trainer.step.train_step import TrainStep

SIMULATED_ROWS = {"deepfm-1m": 10**6, "deepfm-10m": 10**7}
SEEDS = {"criteo": 5}
"""The others take one, as their seeds differ little."""


def _build(pipeline: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "recmill", "fg", pipeline, *arguments], check=True)


def public_store(name: str, data: Path, work: Simulated, validation: bool) -> Path:
    """The example's pipeline file, with its store beside it. Criteo has no days, so its validation has its own."""
    folder, shortened = min(data.glob(f"{name}*")), validation and name == "criteo"

    def make(draft: Path) -> None:
        pipeline = quality.beside_its_data(name, folder, draft)
        if shortened:
            file = next(draft.glob("train.t*"))
            lines = (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).splitlines(True)
            file.unlink()
            (draft / "train.tsv").write_bytes(b"".join(lines[: round(len(lines) * 0.8)]))
        _build(pipeline, *quality.CASES[name].days)

    return work.once(f"{name}-shortened" if shortened else name, make) / "pipeline.yaml"


def simulated_store(rows: int, work: Simulated) -> Path:
    def make(draft: Path) -> None:
        content = sections(work.events(rows), Path("store"), {"min_count": MIN_COUNT}, "deepfm")
        (draft / "pipeline.yaml").write_text(json.dumps(content))
        _build(draft / "pipeline.yaml")

    return work.once(f"deepfm-{rows}", make) / "pipeline.yaml"


def holdout_auc(pipeline: Pipeline, days: Days, ranks: Ranks) -> float:
    """Of a new model after one pass in date order, with the steps that `recmill train` takes. Nothing is saved."""
    plan = plan_training(pipeline, days, StartOptions(restart=True), lambda *_: None)
    pipeline, model, store = plan.pipeline, new_model(plan.pipeline), Store(pipeline.data.store)
    table_plan = plan_tables(pipeline.data, model.table_dim, pipeline.train, machine_of(ranks))
    train_step, maps = TrainStep(pipeline, model, table_plan, ranks), StoredMaps(pipeline.data, store, plan.manifests)
    objective = train_step.objective
    dataset = StoreDataset(pipeline, plan.manifests, pipeline.data, pipeline.tasks.main.label)
    for phase in plan.phases:
        train_step.tables.move_to(maps.table_maps(phase.segments[-1].day))
        key_maps = maps.maps_to_look_up(phase.segments, train_step.tables.maps)
        for rows in dataset.rows.batches(phase.segments, objective.target_columns, key_maps, pipeline.train.batch_size):
            train_step.step(objective.prepare(rows, 1))()
    with train_step.evaluation_mode() as trained:
        return evaluate(trained, EvalData(pipeline, plan.manifests, plan.holdout), MetricRequest()).metrics["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=[*quality.CASES, *SIMULATED_ROWS])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--l2", nargs="+", default=["default", "0", "0.01", "0.1"])
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    work = Simulated(options.work.resolve())
    keep_freed_blocks()

    print(f"| Data | {' | '.join(options.l2)} |\n{'|---' * (1 + len(options.l2))}|", flush=True)
    with join_ranks(torch.device("cpu"), None) as ranks:
        for name in options.names:
            end: str | None
            if rows := SIMULATED_ROWS.get(name):
                file, end, holdout = simulated_store(rows, work), DAY, f"{100 * HELD_OUT / rows:g}%"
                shared = [f"train.holdout={holdout}"] if options.validation else []
            else:
                file, shared = public_store(name, options.data, work, options.validation), []
                end = quality.CASES[name].last_day_before_test
            days, means = Days.parse(end=end if options.validation else None), []
            for l2 in options.l2:
                settings = [*shared, f"train.embedding_l2={'null' if l2 == 'default' else l2}"]
                seeded = (commands.load(file, [*settings, f"train.seed={seed}"]) for seed in range(SEEDS.get(name, 1)))
                means.append(np.mean([holdout_auc(pipeline, days, ranks) for pipeline in seeded]))
            print(f"| {name} | {' | '.join(f'{auc:.4f}' for auc in means)} |", flush=True)


if __name__ == "__main__":
    main()
