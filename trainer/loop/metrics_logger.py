"""What training shows and logs as it goes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any, Protocol, TypeVar

from rich import box
from rich.table import Table

from features.quality.day_statistics import table_statistics
from features.runtime.console import console, progress_bar, say
from features.store.manifest import Manifest
from trainer.config.segments import TrainingPhase

Item = TypeVar("Item")
CURVE_POINTS, FLUSH_SECONDS = 100, 30


class RunLog(Protocol):
    """Where the curves go: an MLflow run, which the loop can also do without."""

    @property
    def id(self) -> str | None: ...

    def log(self, points: Sequence[tuple[str, float, int]]) -> None: ...


class MetricsLogger:
    """`run` is the first rank's alone. `positions` is how many the job has to go through."""

    def __init__(self, run: RunLog | None, positions: int, rows_a_step: int) -> None:
        self.run, self.positions = run, positions
        self.expect(rows_a_step)
        self.rows, self.seconds, self.waited = 0, 0.0, 0.0
        self.days: list[dict[str, Any]] = []
        self._unlogged, self._steps = list[tuple[str, float, int]](), list[tuple[int, float, int]]()
        self._bar = progress_bar()
        self._task = self._bar.add_task("Training", total=positions)
        self._last_point, self._flushed = (time.monotonic(), 0.0), time.monotonic()
        self._where, self._loss, self._position = "", "", 0

    def expect(self, rows_a_step: int) -> None:
        self.every = max(1, self.positions // max(1, rows_a_step) // CURVE_POINTS)

    @contextmanager
    def progress(self) -> Iterator[None]:
        with self._bar:
            yield
            self._bar.update(self._task, completed=self._bar.tasks[0].total)

    @contextmanager
    def epoch(self, stretch: TrainingPhase) -> Iterator[None]:
        alone = len(stretch.segments) == stretch.epochs == 1
        self._where, self._position = (
            str(stretch.segments[0].day) if alone else f"epoch {stretch.epoch + 1}",
            stretch.position,
        )
        begun = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - begun

    def timed(self, batches: Iterator[Item]) -> Iterator[Item]:
        """Notes how much time is spent on getting batches."""
        asked = time.monotonic()
        for batch in batches:
            self.waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def step(self, step: int, loss: float, rows: int, position: int) -> None:
        self.rows += rows
        self._steps.append((step, loss, rows))
        if len(self._steps) >= self.every:
            self._add_point()
        if time.monotonic() > self._flushed + FLUSH_SECONDS:
            self._send()
        self._bar.update(
            self._task, advance=position - self._position, description=f"Training: {self._where}{self._loss}"
        )
        self._position = position

    def _add_point(self) -> None:
        if self._steps:
            steps, losses, rows = zip(*self._steps, strict=True)
            self._unlogged.append(("train_loss", sum(losses) / sum(rows), steps[-1]))
            self._steps, self._loss = [], f", loss {self._unlogged[-1][1]:.4f}"
            (then, waited), self._last_point = self._last_point, (time.monotonic(), self.waited)
            seconds = self._last_point[0] - then
            self._unlogged.append(("train_rows_per_second", sum(rows) / seconds, steps[-1]))
            self._unlogged.append(("train_data_wait_share", (self.waited - waited) / seconds, steps[-1]))

    def day(self, day: date, scored: Mapping[str, Any], step: int) -> None:
        self.days.append({"day": str(day), "rows": scored["eval_rows"]} | scored["metrics"])
        self._unlogged += [(f"day_{name}", value, step) for name, value in scored["metrics"].items()]

    def tables(self, manifest: Manifest, step: int) -> None:
        """The health of the ZCH tables on the day whose maps come into use."""
        for table, own in table_statistics(manifest).items():
            figures = {key: own[key] for key in ("admitted", "evicted", "unknown_share", "occupancy")}
            self._unlogged += [
                (f"zch_{key}/{table}", value, step) for key, value in figures.items() if value is not None
            ]

    def validation(self, epoch: int, metrics: Mapping[str, float], step: int) -> None:
        self._unlogged += [(f"validation_{name}", value, step) for name, value in metrics.items()]
        say(f"Validation after epoch {epoch}: {headline(metrics)}.")

    def flush(self) -> None:
        self._add_point()
        self._send()

    def _send(self) -> None:
        if self.run:
            self.run.log(self._unlogged)
        self._unlogged, self._flushed = [], time.monotonic()

    @property
    def speed(self) -> dict[str, float]:
        return (
            {"rows_per_second": self.rows / self.seconds, "data_wait_share": self.waited / self.seconds}
            if self.rows
            else {}
        )


def headline(metrics: Mapping[str, float]) -> str:
    """With several tasks, each one's first metric."""
    by_task = {name.partition("/")[2]: name for name in reversed(list(metrics)) if "/" in name}
    plain: tuple[str, ...] = ("auc", "gauc", "logloss") if "logloss" in metrics else ("mse", "xauc")
    if lead := next((name for name in metrics if name.startswith("recall_at_")), None):
        plain = (lead, lead.replace("recall", "ndcg"), f"popular_{lead}")
    shown = list(by_task.values())[::-1] or [name for name in plain if name in metrics]
    return ", ".join(f"{name} {metrics[name]:.4f}" for name in shown) or "no metrics"


def show_selection(chances: Mapping[str, float]) -> None:
    table = Table("rank", "feature", "chance of being kept", box=box.SIMPLE_HEAD, show_edge=False)
    for rank, (name, chance) in enumerate(chances.items(), 1):
        table.add_row(str(rank), name, f"{chance:.3f}")
    console.print(table)
