"""Accumulates the registered metrics of each of a ranker's tasks, over all rows and for each value of each slice."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import Column
from features.store.manifest import ROW_ID
from trainer.config.pipeline import MetricColumns
from trainer.config.stored_columns import group_keys, numbers
from trainer.config.tasks import Task, Tasks
from trainer.data.splits import uniform_by_row_id
from trainer.evaluation.result import EvalResult
from trainer.metrics.group_rows import GroupedMetric, Peers
from trainer.metrics.registry import Metric, ScoredRows, registered_metrics

MAX_SLICE_VALUES = 100
"""How many values of a slice are reported: those with the most rows."""
MAX_TRACKED_VALUES = 300
"""How many are accumulated apart: those that sort first, a choice that does not depend on the order of the rows."""
MISSING, OTHERS = "(missing)", "(others)"
"""The values of a slice for rows that have none, and for those beyond `MAX_SLICE_VALUES`."""


def split_by_slice(rows: pa.Table, column: str, words: Mapping[str, str]) -> list[tuple[str, np.ndarray]]:
    """Returns each value of a slice's column, as its word if it has one, with the indices of its rows."""
    values = Column.of(rows, column).id().fill_null(MISSING).dictionary_encode()
    texts = values.dictionary.to_pylist()
    groups = split_by_group(np.arange(len(rows)), values.indices.to_numpy())
    return [(words.get(texts[code], texts[code]), indices) for code, indices in groups]


@dataclass
class _SliceValue:
    metrics_by_task: dict[str, list[Metric]]
    rows: int = 0

    def merge(self, other: "_SliceValue") -> None:
        self.rows += other.rows
        _merge_metrics(self.metrics_by_task, other.metrics_by_task)


class TaskMetrics:
    """Takes scored rows a batch at a time. The stream, whose rows are scored as they arrive, feeds it directly."""

    def __init__(self, tasks: Tasks, metric_columns: MetricColumns) -> None:
        self.tasks = tasks
        self.metric_columns = metric_columns
        self.rows = 0
        self._classes = {task.name: _metric_classes(task, metric_columns) for task in tasks}
        self._overall = {name: [metric() for metric in classes] for name, classes in self._classes.items()}
        self._slices: dict[str, dict[str, _SliceValue]] = {column: {} for column in metric_columns.slices}
        self._session_columns = {
            task.name: task.loss.session or metric_columns.group
            for task in tasks
            if any("sessions" in metric.needs for metric in self._classes[task.name])
        }

    @property
    def columns(self) -> list[str]:
        """The stored columns that `add` reads."""
        optional = (self.metric_columns.group, self.metric_columns.target, *self._session_columns.values())
        return [*self.tasks.columns, *filter(None, optional), *self._slices]

    @property
    def may_sample(self) -> bool:
        """Whether a metric may take a sample. It is drawn by row id if `add` is given that column, or else by order."""
        return any("targets" in metric.needs for classes in self._classes.values() for metric in classes)

    def add(self, rows: pa.Table, logits: Mapping[str, np.ndarray]) -> None:
        """Takes in a batch, with each task's logits for all of its rows."""
        draws = self._draws(rows) if self.may_sample else None
        self.rows += len(rows)
        groups = group_keys(rows, self.metric_columns.group) if self.metric_columns.group else None
        targets = numbers(rows, self.metric_columns.target) if self.metric_columns.target else None
        slice_values = [value for column in self._slices for value in self._count_slice_values(rows, column)]
        for task in self.tasks:
            labels, task_logits = task.labels(rows), logits[task.name]
            counted = ~np.isnan(labels)
            session_column = self._session_columns.get(task.name)
            task_targets = labels if task.loss.kind == "number" else targets
            scored = ScoredRows(
                labels[counted],
                task_logits[counted],
                groups=None if groups is None else groups[counted],
                targets=None if task_targets is None else task_targets[counted],
                sessions=group_keys(rows, session_column)[counted] if session_column else None,
                draws=None if draws is None else draws[counted],
            )
            for metric in self._overall[task.name]:
                metric.add(scored)
            for slice_value, indices in slice_values:
                counted_indices = indices[counted[indices]]
                for metric in slice_value.metrics_by_task[task.name]:
                    metric.add(ScoredRows(labels[counted_indices], task_logits[counted_indices]))

    def finish_groups(self, peers: Peers) -> None:
        """Brings each group's rows to one rank, and reduces them there. Every rank calls this before any `merge`."""
        for metrics in self._overall.values():
            for metric in metrics:
                if isinstance(metric, GroupedMetric):
                    metric.finish_groups(peers)

    def merge(self, other: "TaskMetrics") -> None:
        """Takes in another rank's rows."""
        self.rows += other.rows
        _merge_metrics(self._overall, other._overall)
        for column, values in other._slices.items():
            for value, accumulators in values.items():
                self._accumulators_of(column, value).merge(accumulators)

    def result(self) -> EvalResult:
        """Returns the metrics of all rows so far. It can be called only once."""
        for column, values in self._slices.items():
            largest_first = sorted(values.keys() - {OTHERS}, key=lambda value: (-values[value].rows, value))
            for value in largest_first[MAX_SLICE_VALUES:]:
                self._accumulators_of(column, OTHERS).merge(values.pop(value))
        metrics = self._by_reported_name(self._overall)
        slices = {
            column: {
                value: {"rows": entry.rows} | self._by_reported_name(entry.metrics_by_task)
                for value, entry in sorted(values.items())
            }
            for column, values in self._slices.items()
        }
        main_metrics = {
            task.name: (task.main_metric, metrics.get(self.tasks.metric_key(task.main_metric, task)))
            for task in self.tasks
        }
        return EvalResult(metrics, self.rows, slices, main_metrics=main_metrics)

    def _draws(self, rows: pa.Table) -> np.ndarray:
        row_ids = rows[ROW_ID].to_numpy() if ROW_ID in rows.column_names else self.rows + np.arange(len(rows))
        return uniform_by_row_id(row_ids, 0, purpose=3)

    def _count_slice_values(self, rows: pa.Table, column: str) -> list[tuple[_SliceValue, np.ndarray]]:
        """Returns the accumulators of each value in this batch, with the indices of its rows."""
        in_batch = []
        # In sorted order, no value takes the place of one that came earlier in the batch.
        for value, indices in sorted(
            split_by_slice(rows, column, self.metric_columns.slices[column]), key=itemgetter(0)
        ):
            accumulators = self._accumulators_of(column, value)
            accumulators.rows += len(indices)
            in_batch.append((accumulators, indices))
        return in_batch

    def _accumulators_of(self, column: str, value: str) -> _SliceValue:
        """If too many values are tracked, the one that sorts last joins `OTHERS`. That may be `value` itself."""
        values = self._slices[column]
        if value in values:
            return values[value]
        if value != OTHERS and len(values) - (OTHERS in values) >= MAX_TRACKED_VALUES:
            others, last = self._accumulators_of(column, OTHERS), max(values.keys() - {OTHERS})
            if value > last:
                return others
            others.merge(values.pop(last))
        values[value] = _SliceValue({name: _for_slice(classes) for name, classes in self._classes.items()})
        return values[value]

    def _by_reported_name(self, metrics_by_task: Mapping[str, list[Metric]]) -> dict[str, float]:
        reported: dict[str, float] = {}
        for task in self.tasks:
            values = {name: value for metric in metrics_by_task[task.name] for name, value in metric.result().items()}
            if task is self.tasks.main:
                reported |= {name: values[name] for name in task.computed_metrics if name in values}
            if len(self.tasks) > 1:
                reported |= {f"{name}/{task.name}": values[name] for name in task.reported_metrics if name in values}
        return reported


def _merge_metrics(by_task: Mapping[str, list[Metric]], other_by_task: Mapping[str, list[Metric]]) -> None:
    for task, metrics in by_task.items():
        for metric, other in zip(metrics, other_by_task[task], strict=True):
            metric.merge(other)


def _metric_classes(task: Task, metric_columns: MetricColumns) -> list[type[Metric]]:
    """Returns the classes of the task's metrics, without those that need a column which is not given."""
    available = task.metric_inputs(metric_columns.group, metric_columns.target)
    classes = dict.fromkeys(registered_metrics(task.loss.kind)[name] for name in task.computed_metrics)
    return [metric for metric in classes if available.issuperset(metric.needs)]


def _for_slice(classes: Iterable[type[Metric]]) -> list[Metric]:
    return [metric.for_slice() for metric in classes if not metric.needs]
