"""One trainer, in this process, on embedding servers in theirs."""

import json
import time
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.quality import beside_its_data
from benchmarks.speed.columns import sections
from benchmarks.speed.simulated import Simulated
from features.columns.days import Days
from recmill.api import commands
from trainer.cluster.actors import started
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer
from trainer.cluster.session import connected
from trainer.jobs import train
from trainer.objectives.ranking.rows import RowRankingObjective
from trainer.planning.start import StartOptions

SEEDS, ROUNDS, DELAY_ROWS, DELAY_BATCH = 3, 3, 200_000, 2048


def _train(file: Path, servers: list[Any], *overrides: str) -> dict[str, Any]:
    hybrid = [f"train.hybrid.servers={len(servers)}"] * bool(servers)
    pipeline = commands.load(file, ["tracking.report=false", "train.score_days=false", *hybrid, *overrides])
    return train.train(pipeline, Days(), StartOptions(restart=True), None, RayContext(servers, [2**32] * len(servers)))


def quality(data: Path, folder: Path) -> list[str]:
    commands.fg(commands.load(file := beside_its_data("kuairand", data, folder)), Days())
    torch.set_num_threads(1)
    modes = {
        "Synchronous": [],
        "Staleness 8": ["train.hybrid.staleness=8"],
        "Staleness 8, fp16 on the wire": ["train.hybrid.staleness=8", "train.hybrid.wire=fp16"],
        "Staleness 64": ["train.hybrid.staleness=64"],
    }
    lines = ["| Training | Mean AUC | Each seed | Largest staleness seen |", "|---" * 4 + "|"]
    with connected(None, 2), started(EmbeddingServer, [{"num_cpus": 1}] * 2, 1) as servers:
        for name, own in modes.items():
            runs = [_train(file, servers if own else [], f"train.seed={seed}", *own) for seed in range(SEEDS)]
            aucs, seen = [run["metrics"]["auc"] for run in runs], [r["usage"]["staleness_max"] for r in runs if own]
            each = ", ".join(f"{auc:.4f}" for auc in aucs)
            lines.append(f"| {name} | {mean(aucs):.4f} | {each} | {max(seen, default='')} |")
    return lines


class LateServer(EmbeddingServer):
    seconds = 0.0

    def delay_by(self, seconds: float) -> None:
        self.seconds = seconds

    def exchange(self, *arguments: Any) -> Any:
        """It does nothing else meanwhile, which is harder on a high staleness than a slow network would be."""
        reply = super().exchange(*arguments)
        time.sleep(self.seconds)
        return reply


def delay(folder: Path) -> list[str]:
    content = sections(Simulated(folder).events(DELAY_ROWS), Path("store"), {"min_count": 2}, "dlrm")
    content["train"]["batch_size"] = DELAY_BATCH
    content["model"] = {"type": "deepfm", "embedding_dim": 16, "hidden": [512, 256]}
    (file := folder / "pipeline.yaml").write_text(json.dumps(content))
    commands.fg(commands.load(file), Days())
    torch.set_num_threads(1)
    seconds, dense_backward = list[float](), RowRankingObjective.backward

    def timed(*arguments: Any) -> Any:
        begun, gradient = time.perf_counter(), dense_backward(*arguments)
        seconds.append(time.perf_counter() - begun)
        return gradient

    with connected(None, 1), started(LateServer, [{"num_cpus": 1}], 1) as servers:
        with patch.object(RowRankingObjective, "backward", timed):
            _train(file, servers, "train.hybrid.staleness=1")
        lines = ["| Delay | Rows/s at staleness 1 | At 8 | Times as fast |", "|---" * 4 + "|"]
        for late in (0, median(seconds)):
            servers[0].delay_by.remote(late)
            rounds = [
                [_train(file, servers, f"train.hybrid.staleness={s}")["usage"]["rows_per_second"] for s in (1, 8)]
                for _ in range(ROUNDS)
            ]
            one, eight = map(median, zip(*rounds, strict=True))
            lines.append(f"| {late * 1000:.0f} ms | {one:,.0f} | {eight:,.0f} | {eight / one:.2f} |")
    return lines
