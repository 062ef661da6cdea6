"""The running metrics, from scores that were given before training, and the gate's verdict on them."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import torch

from trainer.batch.feature_batch import FeatureBatch
from trainer.config.sections.stream import StreamSpec
from trainer.data.read_plan import concatenate
from trainer.evaluation.result import DayScore, EvalResult
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.gate.rules import objections, why_broken
from trainer.serving.scorer import Scorer
from trainer.stream.base import Base


@dataclass(frozen=True)
class Finding:
    metrics: dict[str, float]
    daily: dict[str, float]
    """The daily model's, on the same rows."""
    objections: list[str]


class Judge:
    """The first rank's alone. The daily model, as it is served, scores the same rows."""

    def __init__(self, base: Base, daily: Scorer, spec: StreamSpec, window: pa.Table | None) -> None:
        pipeline = base.origin.pipeline
        self.daily, self.spec, self.tasks, self.rules = daily, spec, pipeline.tasks, pipeline.promote
        if (
            "min_rows" not in self.rules.model_fields_set
        ):  # the default is for versions, and would delay the first delta
            self.rules = self.rules.model_copy(update={"min_rows": 1})
        self.usual = base.usual_auc
        self.wanted = replace(pipeline.metric_columns, slices=pipeline.gate_columns(pipeline.data).slices)
        self.columns = list(dict.fromkeys(TaskMetrics(self.tasks, self.wanted).columns))
        usable = window is not None and len(window) and {*self.columns} <= {*window.column_names}
        self._parts = (
            [window.select([*self.columns, *self._names("ours"), *self._names("daily")])] if window and usable else []
        )

    @property
    def window(self) -> pa.Table:
        """The newest rows, with both models' outputs."""
        self._parts = [concatenate(self._parts)[-self.spec.gate_rows :]] if self._parts else []
        return self._parts[0] if self._parts else pa.table({"none": pa.nulls(0)})

    def add(self, rows: pa.Table, outputs: np.ndarray) -> None:
        daily = self.daily
        with torch.inference_mode():
            examples = FeatureBatch.from_columns(rows, daily.features, daily.maps)
            theirs = np.nan_to_num(daily.run_forward(examples, daily.dense).numpy().reshape(outputs.shape))
        columns = {name: rows[name] for name in self.columns}
        for who, own in (("ours", outputs), ("daily", theirs)):
            columns |= zip(self._names(who), np.ascontiguousarray(own.T), strict=True)
        self._parts.append(pa.table(columns))
        while sum(map(len, self._parts[1:])) >= self.spec.gate_rows:
            del self._parts[0]

    def finding(self, trained_rows: int) -> Finding:
        """A few rows cannot tell a good model from a bad one, and can have changed it but little."""
        if not len(window := self.window):
            return Finding({}, {}, [])
        ours, theirs = self._figures(window, "ours"), self._figures(window, "daily")
        found = []
        if trained_rows >= self.spec.judge_after or trained_rows < self.rules.min_rows:
            counted = replace(ours, rows=trained_rows)
            broken = why_broken(self.rules, self.usual, theirs.overall, who="the daily model")
            found = (
                [f"of the newest events, {broken}"] if broken else objections(self.rules, counted, theirs, self.usual)
            )
        return Finding(dict(ours.metrics), dict(theirs.metrics), found)

    def _names(self, who: str) -> list[str]:
        return [f"__{who}_{number}" for number in range(self.tasks.width)]

    def _figures(self, window: pa.Table, who: str) -> EvalResult:
        report, labels = TaskMetrics(self.tasks, self.wanted), self.tasks.main.labels(window)
        report.add(window, self.tasks.logits(np.stack([window[name].to_numpy() for name in self._names(who)], 1)))
        figures = report.result()
        score = DayScore(figures.metrics.get("auc"), int((labels == 1).sum()), int((labels == 0).sum()))
        return replace(figures, days={date.min: score})
