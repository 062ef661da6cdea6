"""Passes over the store's rows: training in date order or shuffled, and scoring the holdout."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pyarrow as pa
import torch
from rich import progress

from features.console import console, warn
from features.errors import RecmillError
from features.store import Store
from features.store.manifest import ROW_ID, TIME, Manifest
from trainer.data import reader
from trainer.data.plan import SHUFFLE_ROWS, count_rows, regrouped, row_groups
from trainer.examples import Examples, binary_labels, columns_for
from trainer.loop.learner import Learner
from trainer.loop.stored_maps import StoredMaps
from trainer.segments import Segment
from trainer.settings import Pipeline

CURVE_POINTS = 100


@dataclass
class Curve:
    """The mean training loss of each stretch of steps."""

    every: int
    points: list[tuple[int, float]] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    rows: int = 0

    def add(self, step: int, loss: torch.Tensor, rows: int) -> None:
        self.losses.append(loss)
        self.rows += rows
        if len(self.losses) >= self.every:
            self.close(step)

    def close(self, step: int) -> None:
        if self.losses:
            self.points.append((step, float(torch.stack(self.losses).sum()) / self.rows))
            self.losses, self.rows = [], 0
            if not math.isfinite(self.points[-1][1]):
                raise diverged(step)


def diverged(step: int) -> RecmillError:
    return RecmillError(
        f"Training diverged by step {step}, and nothing was saved. Lower the learning rates, "
        "or give raw features with large values a normalizer, such as log1p."
    )


@dataclass(frozen=True)
class TrainingReport:
    rows: int = 0
    seconds: float = 0
    curve: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Passes:
    pipeline: Pipeline
    store: Store
    manifests: Mapping[date, Manifest]
    maps: StoredMaps
    learner: Learner

    def train(self, segments: list[Segment], map_day: date | None) -> TrainingReport:
        """`map_day` is the day of the learner's maps. They never go back, which would drop the newer ids' vectors."""
        settings, learner, began = self.pipeline.train, self.learner, time.monotonic()
        total = count_rows(segments, self.manifests, self.store) * settings.epochs
        curve = Curve(max(1, total // settings.batch_size // CURVE_POINTS))
        one_map = settings.shuffled or settings.epochs > 1
        columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
        with progress.Progress(
            *columns, progress.TimeRemainingColumn(elapsed_when_finished=True), console=console
        ) as bar:
            task = bar.add_task("Training", total=total)
            for stretch in [segments] if one_map else [[segment] for segment in segments]:
                if map_day is None or stretch[-1].day >= map_day:
                    learner.move_to({name: self.maps.of(stretch[-1].day, name) for name in learner.maps})
                else:
                    warn(
                        f"{stretch[-1].day} is trained under the maps of {map_day}, so ids that those lack are unknown."
                    )
                known = learner.met()
                for epoch in range(settings.epochs):
                    met = known if epoch == settings.epochs - 1 else {name: rows.copy() for name, rows in known.items()}
                    for examples, labels in self._batches(stretch):
                        curve.add(learner.steps + 1, learner.step(examples, labels, met), len(labels))
                        loss = f", loss {curve.points[-1][1]:.4f}" if curve.points else ""
                        where = f"epoch {epoch + 1}" if one_map else stretch[0].day
                        bar.update(task, advance=len(labels), description=f"Training: {where}{loss}")
        curve.close(learner.steps)
        if not learner.is_finite():
            raise diverged(learner.steps)
        return TrainingReport(total, time.monotonic() - began, curve.points)

    def _batches(self, segments: list[Segment]) -> Iterator[tuple[Examples, np.ndarray]]:
        settings, features, label = self.pipeline.train, self.pipeline.data, self.pipeline.label
        # A stored row is a cache, good only under the map of its own day.
        looked_up = {
            name: own.owners
            for name, own in self.learner.maps.items()
            if not all(self.maps.rows_hold(segment.day, name, own) for segment in segments)
        }
        columns = [label, *columns_for(features, looked_up)]
        groups, rng = row_groups(segments, self.manifests, features), None
        if settings.shuffled:
            rng = np.random.default_rng([settings.seed, self.learner.steps])
            groups = [groups[number] for number in rng.permutation(len(groups))]
        size = settings.batch_size
        for table in regrouped(reader.read(self.store, groups, columns), SHUFFLE_ROWS if rng else 0, size, rng):
            examples, labels = Examples.of(table, features, looked_up), binary_labels(table, label)
            for start in range(0, len(table), size):
                yield examples[start : start + size], labels[start : start + size]

    def score(self, segments: list[Segment]) -> pa.Table:
        """The row id, time, label and `__logit` of each row, scored through the model's own maps."""
        features, label = self.pipeline.data, self.pipeline.label
        maps = {name: self.learner.tables[name].scoring_map() for name in self.learner.maps}
        kept = [ROW_ID, TIME, label]
        columns = [*kept, *columns_for(features, maps)]
        return pa.concat_tables(
            table.select(kept).append_column(
                "__logit", pa.array(self.learner.logits(Examples.of(table, features, maps)))
            )
            for table in reader.read(self.store, row_groups(segments, self.manifests, features), columns)
        )
