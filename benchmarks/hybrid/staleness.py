"""Measures what stale embedding rows cost in AUC, and what they give in speed when the servers answer late.

    python -m benchmarks.hybrid quality data/kuairand
    python -m benchmarks.hybrid delay

The one trainer is this process, and each embedding server is a Ray actor.
"""

import json
import time
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.common.markdown import table_header, table_row
from benchmarks.quality import copy_example_with_data
from benchmarks.speed.simulated import WorkFolder
from benchmarks.speed.workload import pipeline_sections
from features.columns.days import Days
from recmill.api import commands
from trainer.cluster.actors import start_actors
from trainer.cluster.connection import connect_to_ray
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer
from trainer.jobs import train
from trainer.objectives.ranking.rows import RowRankingObjective
from trainer.planning.start import StartOptions

QUALITY_SEEDS = 3
DELAY_ROUNDS, DELAY_ROWS, DELAY_BATCH_SIZE = 3, 200_000, 2048


def _train(file: Path, servers: list[Any], *overrides: str) -> dict[str, Any]:
    """Trains a new model on these servers, or without any synchronously, and returns the command's result."""
    settings = ["tracking.report=false", "train.score_days=false"]
    if servers:
        settings.append(f"train.hybrid.servers={len(servers)}")
    pipeline = commands.load_pipeline(file, [*settings, *overrides])
    return train.train(pipeline, Days(), StartOptions(restart=True), None, RayContext(servers, [2**32] * len(servers)))


def measure_quality(data: Path, folder: Path) -> list[str]:
    """Trains the KuaiRand example at several stalenesses, and returns the lines of a Markdown table of the AUCs."""
    file = copy_example_with_data("kuairand", data, folder)
    commands.fg(commands.load_pipeline(file), Days())
    torch.set_num_threads(1)
    modes = {
        "Synchronous": [],
        "Staleness 8": ["train.hybrid.staleness=8"],
        "Staleness 8, fp16 on the wire": ["train.hybrid.staleness=8", "train.hybrid.wire=fp16"],
        "Staleness 64": ["train.hybrid.staleness=64"],
    }
    lines = [table_header("Training", "Mean AUC", "Each seed", "Largest staleness seen")]
    with connect_to_ray(None, 2), start_actors(EmbeddingServer, [{"num_cpus": 1}] * 2, 1) as all_servers:
        for name, overrides in modes.items():
            servers = all_servers if overrides else []
            runs = [_train(file, servers, f"train.seed={seed}", *overrides) for seed in range(QUALITY_SEEDS)]
            aucs = [run["metrics"]["auc"] for run in runs]
            staleness = max(run["usage"]["staleness_max"] for run in runs) if servers else ""
            lines.append(table_row(name, f"{mean(aucs):.4f}", ", ".join(f"{auc:.4f}" for auc in aucs), staleness))
    return lines


class DelayedServer(EmbeddingServer):
    """An embedding server that sleeps before each reply.

    It does nothing else meanwhile, which is harder on a high staleness than a slow network would be.
    """

    delay_seconds = 0.0

    def set_delay(self, seconds: float) -> None:
        """Sets how long every later reply is delayed."""
        self.delay_seconds = seconds

    def exchange(self, *arguments: Any) -> Any:
        """Returns the usual reply, after the delay."""
        reply = super().exchange(*arguments)
        time.sleep(self.delay_seconds)
        return reply


def _dense_step_seconds(file: Path, servers: list[Any]) -> float:
    """Trains once, and returns the median time of the dense model's forward and backward pass."""
    seconds, backward = list[float](), RowRankingObjective.backward

    def timed_backward(*arguments: Any) -> Any:
        began = time.perf_counter()
        gradient = backward(*arguments)
        seconds.append(time.perf_counter() - began)
        return gradient

    with patch.object(RowRankingObjective, "backward", timed_backward):
        _train(file, servers, "train.hybrid.staleness=1")
    return median(seconds)


def measure_delay(folder: Path) -> list[str]:
    """Returns the lines of a Markdown table of the speed at staleness 1 and 8, without a delay and with one.

    The delay is as long as the dense model's forward and backward pass.
    """
    sections = pipeline_sections(WorkFolder(folder).events(DELAY_ROWS), Path("store"), {"min_count": 2})
    sections["train"]["batch_size"] = DELAY_BATCH_SIZE
    sections["model"] = {"type": "deepfm", "embedding_dim": 16, "hidden": [512, 256]}
    file = folder / "pipeline.yaml"
    file.write_text(json.dumps(sections))
    commands.fg(commands.load_pipeline(file), Days())
    torch.set_num_threads(1)

    lines = [table_header("Delay", "Rows/s at staleness 1", "At 8", "Times as fast")]
    with connect_to_ray(None, 1), start_actors(DelayedServer, [{"num_cpus": 1}], 1) as servers:
        for delay in (0, _dense_step_seconds(file, servers)):
            servers[0].set_delay.remote(delay)
            speeds: dict[int, list[float]] = {1: [], 8: []}
            for staleness in [*speeds] * DELAY_ROUNDS:
                result = _train(file, servers, f"train.hybrid.staleness={staleness}")
                speeds[staleness].append(result["usage"]["rows_per_second"])
            at_1, at_8 = median(speeds[1]), median(speeds[8])
            lines.append(table_row(f"{delay * 1000:.0f} ms", f"{at_1:,.0f}", f"{at_8:,.0f}", f"{at_8 / at_1:.2f}"))
    return lines
