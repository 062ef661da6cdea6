"""What an evaluation returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from math import sqrt
from typing import Any

import numpy as np

from trainer.evaluation.baselines import ConstantBaseline, PopularityBaseline


@dataclass(frozen=True)
class DayScore:
    """The main task's AUC on some rows, usually a day's, and how many of them have each label."""

    auc: float | None
    positives: int
    negatives: int

    @property
    def standard_error(self) -> float:
        """The standard error that the AUC would have if the scores were random."""
        return sqrt((self.positives + self.negatives + 1) / (12 * self.positives * self.negatives))


@dataclass(frozen=True)
class EvalResult:
    """One model's figures on some rows. A metric that those rows do not define is left out."""

    metrics: dict[str, float]
    """Plain names are the main task's. With several tasks, each also has `<metric>/<task>`."""
    rows: int
    slices: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    """By column and then by value: `rows`, and the metrics of those rows."""
    days: Mapping[date, DayScore] = field(default_factory=dict)
    """Filled in for `MetricRequest.by_day`."""
    main_metrics: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    """For each task, the main one first: the metric that it is judged by, and that metric's value."""
    constants: Mapping[str, ConstantBaseline] = field(default_factory=dict)
    """For `MetricRequest.with_baseline`: a ranker's loss against a constant's, by task."""
    popularity: PopularityBaseline | None = None
    """For `MetricRequest.with_baseline`: a retrieval model's recall against that of popular items."""
    queries: Mapping[int, np.ndarray] = field(default_factory=dict)
    """For `MetricRequest.by_query`: each query's `QUERY_METRICS` at the first k, by the id of its row."""

    def as_json(self) -> dict[str, Any]:
        """Returns the result's entries in a command's JSON."""
        return {"metrics": self.metrics, "slices": self.slices, "eval_rows": self.rows}

    @property
    def main_metric(self) -> str:
        """The name of the metric that the main task is judged by."""
        return next((metric for metric, _ in self.main_metrics.values()), "auc")

    @property
    def main_constant(self) -> ConstantBaseline | None:
        """The main task's entry in `constants`."""
        return self.constants.get(next(iter(self.main_metrics), ""))

    @property
    def judged_rows(self) -> int:
        """The number of rows with a label for the main task, if `constants` counted them, or else of all rows."""
        return self.main_constant.rows if self.main_constant else self.rows

    @property
    def overall(self) -> DayScore:
        """The AUC of all rows, with the counts of all `days`."""
        days = self.days.values()
        return DayScore(self.metrics.get("auc"), sum(day.positives for day in days), sum(day.negatives for day in days))
