"""Evaluates a ranker: scores each stored row, and accumulates the metrics of each task."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.io.user_tables import with_scores
from features.store.manifest import ROW_ID, TIME_COLUMN
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.base import ComparisonRequest, EvalData, EvalModel, Evaluator, MetricRequest
from trainer.evaluation.baselines import ConstantBaselines
from trainer.evaluation.ranking_comparison import compare_rankers
from trainer.evaluation.result import DayScore, EvalResult
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.metrics.binary import BinaryMetrics
from trainer.metrics.registry import ScoredRows


class RankingEvaluator(Evaluator):
    """For models that give every row a score for each task."""

    purpose = "ranks"

    def evaluate(self, model: EvalModel, data: EvalData, request: MetricRequest) -> EvalResult:
        rows, tasks, ranks = data.open(model).rows, model.tasks, model.ranks
        metrics = TaskMetrics(tasks, request.columns)
        columns = metrics.columns
        baselines = ConstantBaselines(tasks, data.pipeline.weight_column) if request.with_baseline else None
        if baselines:
            columns += baselines.columns
        if request.score_file:
            columns += [ROW_ID, TIME_COLUMN]
        elif metrics.may_sample:
            columns.append(ROW_ID)

        rows.planned_days |= {segment.day for segment in data.segments}
        days = {}
        for segments in [[segment] for segment in data.segments] if request.by_day else [data.segments]:
            day_auc = _DayAuc(tasks.main)
            for table, outputs in model.scored_batches(rows, segments, columns):
                logits = tasks.logits(outputs)
                metrics.add(table, logits)
                if baselines:
                    baselines.add(table, logits)
                if request.by_day:
                    day_auc.add(table, logits[tasks.main.name])
                if request.score_file:
                    request.score_file.add(with_scores(_ids_and_labels(table, tasks), tasks.score_columns(outputs)))
            if request.by_day:
                ranks.reduce(day_auc, _DayAuc.merge)
                days[segments[0].day] = day_auc.result()

        metrics.finish_groups(ranks)
        ranks.reduce(metrics, TaskMetrics.merge)
        if baselines:
            ranks.reduce(baselines, ConstantBaselines.merge)
        return ranks.run_on_rank0(
            lambda: replace(metrics.result(), days=days, constants=baselines.result() if baselines else {})
        )

    def compare(self, comparison: ComparisonRequest, data: EvalData) -> dict[str, Any]:
        return compare_rankers(comparison, data)


class _DayAuc:
    """Accumulates a `DayScore`, which stays empty for a task that is not binary."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.metrics = BinaryMetrics.for_slice()
        self.positives = 0

    def add(self, rows: pa.Table, logits: np.ndarray) -> None:
        if self.task.loss.kind == "binary":
            labels = self.task.labels(rows)
            counted = ~np.isnan(labels)
            self.metrics.add(ScoredRows(labels[counted], logits[counted]))
            self.positives += int(labels[counted].sum())

    def merge(self, other: "_DayAuc") -> None:
        self.metrics.merge(other.metrics)
        self.positives += other.positives

    def result(self) -> DayScore:
        return DayScore(self.metrics.result().get("auc"), self.positives, self.metrics.row_count - self.positives)


def _ids_and_labels(rows: pa.Table, tasks: Tasks) -> pa.Table:
    """Returns the rows' ids, times and labels. A label is null if the row was read only for another task's outcome."""
    for label in {task.label for task in tasks if task.due_column}:
        is_due = np.any([rows[task.due_column].to_numpy() for task in tasks if task.label == label], axis=0)
        rows = rows.set_column(rows.column_names.index(label), label, pc.if_else(is_due, rows[label], None))
    return rows.select([ROW_ID, TIME_COLUMN, *(column for column in tasks.columns if column not in tasks.due_columns)])
