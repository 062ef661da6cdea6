"""Compares two rankers on the same rows: the difference in each shared task's metrics, with a confidence interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.hashing import hash_ids
from features.runtime.console import warn
from features.store.manifest import ROW_ID
from trainer.config.stored_columns import NO_GROUP, group_keys, stored_column
from trainer.config.tasks import Task
from trainer.data.read_plan import concatenate
from trainer.data.splits import uniform_by_row_id
from trainer.evaluation.base import ComparisonRequest, EvalData, EvalModel
from trainer.evaluation.paired_difference import Measure, auc_measure, difference, mean_measure
from trainer.evaluation.task_metrics import MAX_SLICE_VALUES, split_by_slice
from trainer.metrics.non_binary import class_log_losses

MAX_ROWS = 5_000_000
"""If there are more rows, a sample of about this many is compared."""


@dataclass(frozen=True)
class _ScoredTask:
    """A task that both models have, with each array covering all compared rows."""

    task: Task
    metric_suffix: str
    labels: np.ndarray
    first_logits: np.ndarray
    second_logits: np.ndarray


def compare_rankers(comparison: ComparisonRequest, data: EvalData) -> dict[str, Any]:
    """See `Evaluator.compare`."""
    pipeline, first, second = data.pipeline, comparison.first, comparison.second
    # A slice's words come from a fitted vocabulary, so take the model that has the most of the slices.
    fitted = max(first.features, second.features, key=lambda side: len(side.features.keys() & set(comparison.slices)))
    metric_columns = pipeline.metric_columns_for(fitted, dict.fromkeys(comparison.slices, "--slice") or None)
    group = (
        stored_column(pipeline.data, comparison.group, "--group", "id") if comparison.group else metric_columns.group
    )
    tasks = _labelling_tasks(comparison.task_pairs)
    label_columns = [column for task in tasks for column in task.columns]
    columns = list(dict.fromkeys([ROW_ID, *filter(None, [group]), *metric_columns.slices, *label_columns]))

    rows, first_logits = _score_sample(first, data, columns)
    _, second_logits = _score_sample(second, data, columns)
    if not len(rows):
        return {"metrics": {}}
    clusters = _clusters(rows, group)
    scored_tasks = [
        _ScoredTask(
            task, f"/{a.name}" if len(tasks) > 1 else "", task.labels(rows), first_logits[a.name], second_logits[b.name]
        )
        for task, (a, b) in zip(tasks, comparison.task_pairs, strict=True)
    ]
    slices = {}
    for column, words in metric_columns.slices.items():
        largest = sorted(split_by_slice(rows, column, words), key=lambda value: -len(value[1]))[:MAX_SLICE_VALUES]
        slices[column] = {
            value: {"rows": len(indices), "metrics": _differences(scored_tasks, clusters, indices)}
            for value, indices in sorted(dict(largest).items())
        }
    metrics = _differences(scored_tasks, clusters, np.arange(len(rows)))
    return {"rows": len(rows), "unit": "row", "metrics": metrics, "slices": slices}


def _labelling_tasks(task_pairs: list[tuple[Task, Task]]) -> list[Task]:
    """Returns the task of each pair that decides which rows count, preferring a model with delayed labels."""
    tasks = [max(pair, key=lambda task: task.due_column is not None) for pair in task_pairs]
    if not any(task.due_column for task in tasks):
        return tasks
    return [task.model_copy(update={"waits": task.waits or []}) for task in tasks]


def _score_sample(model: EvalModel, data: EvalData, columns: list[str]) -> tuple[pa.Table, Mapping[str, np.ndarray]]:
    """Returns the sampled rows and each task's logits. The sample and its order depend on `columns` alone."""
    stored = data.open(model).rows
    sampled_share = MAX_ROWS / max(1, stored.position_count(data.segments, columns))
    tables, outputs = [], []
    for table, batch_outputs in model.scored_batches(stored, data.segments, columns):
        sampled = uniform_by_row_id(table[ROW_ID].to_numpy(), 0, 2) < sampled_share
        tables.append(table.select(columns).filter(sampled))
        outputs.append(batch_outputs[sampled])
    if not tables:
        return pa.table({}), {}
    return concatenate(tables), model.tasks.logits(np.concatenate(outputs))


def _clusters(rows: pa.Table, group: str | None) -> np.ndarray:
    """Returns a hash for each row. The rows of one group have the same hash."""
    row_hashes = hash_ids(rows[ROW_ID].combine_chunks().cast(pa.string()))
    if not group:
        warn("the intervals take the rows as independent. If users have several, give --group or metrics.group_by.")
        return row_hashes
    keys = group_keys(rows, group)
    return np.where(keys == NO_GROUP, row_hashes, keys)


def _differences(scored_tasks: list[_ScoredTask], clusters: np.ndarray, indices: np.ndarray) -> dict[str, Any]:
    """Returns each metric's `difference` on these rows, if they define it."""
    differences = {}
    for scored in scored_tasks:
        counted = indices[~np.isnan(scored.labels[indices])]
        if not len(counted):
            continue
        first = _measures(scored.task, scored.labels[counted], scored.first_logits[counted])
        second = _measures(scored.task, scored.labels[counted], scored.second_logits[counted])
        for name in first:
            if interval := difference(first[name], second[name], clusters[counted]):
                differences[name + scored.metric_suffix] = interval
    return differences


def _measures(task: Task, labels: np.ndarray, logits: np.ndarray) -> dict[str, Measure]:
    logits = logits.astype(np.float64)
    if task.loss.kind == "number":
        return {"mse": mean_measure(np.square(logits - labels))}
    if task.loss.kind == "classes":
        return {"logloss": mean_measure(class_log_losses(labels, logits))}
    losses = np.logaddexp(0, np.where(labels == 1, -logits, logits))
    return {"auc": auc_measure(labels, logits), "logloss": mean_measure(losses)}
