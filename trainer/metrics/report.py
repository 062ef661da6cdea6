"""All the metrics of some scored rows: by task, by group and by slice."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import Column
from trainer.config.pipeline import MetricColumns
from trainer.config.sections.tasks import METRICS, is_at_k
from trainer.config.stored_columns import group_keys, numbers
from trainer.config.tasks import Task, Tasks
from trainer.metrics.binary import MOST_BINS, BinaryMetrics
from trainer.metrics.non_binary import ClassMetrics, NumberMetrics
from trainer.metrics.pairs import GroupedAgreement, SampledAgreement, rows_of

MOST_SLICES, SLICE_BINS = 100, 2**16
MISSING, OTHERS = "(missing)", "(others)"
Metrics = BinaryMetrics | ClassMetrics | NumberMetrics


def metrics_for(task: Task, bins: int) -> Metrics:
    kind = task.loss.kind
    return BinaryMetrics(bins) if kind == "binary" else ClassMetrics() if kind == "classes" else NumberMetrics()


def is_metric(name: str) -> bool:
    return name.partition("/")[0] in METRICS["binary"] or is_at_k(name.removeprefix("popular_"))


@dataclass
class _Slice:
    tasks: dict[str, Metrics] = field(default_factory=dict)
    rows: int = 0


class Report:
    """The plain names are the main task's. With several tasks, each also has `<metric>/<task>`."""

    def __init__(self, tasks: Tasks, wanted: MetricColumns) -> None:
        self.tasks, self.wanted, self.rows = tasks, wanted, 0
        self.overall = {task.name: metrics_for(task, MOST_BINS) for task in tasks}
        self.pairs: dict[str, dict[str, GroupedAgreement | SampledAgreement]] = {
            task.name: {"gauc": GroupedAgreement(), "grouped_xauc": GroupedAgreement(), "xauc": SampledAgreement()}
            for task in tasks
        }
        self.slices: dict[str, dict[str, _Slice]] = {name: {} for name in wanted.slices}

    @property
    def columns(self) -> list[str]:
        return [*self.tasks.columns, *filter(None, (self.wanted.group, self.wanted.target)), *self.slices]

    def add(self, rows: pa.Table, logits: Mapping[str, np.ndarray]) -> None:
        self.rows += len(rows)
        groups = group_keys(rows, self.wanted.group) if self.wanted.group else None
        targets = numbers(rows, self.wanted.target) if self.wanted.target else None
        slices = [each for name in self.slices for each in self._slices_of(rows, name)]
        for task in self.tasks:
            labels, own, kind = task.labels(rows), logits[task.name], task.loss.kind
            counted = ~np.isnan(labels)
            self.overall[task.name].add(labels[counted], own[counted])
            for part, members in slices:
                inside = members[counted[members]]
                part.tasks[task.name].add(labels[inside], own[inside])
            ranked = labels if kind == "number" else None if targets is None else np.where(counted, targets, np.nan)
            for name, group, target in (
                ("gauc", groups, labels),
                ("grouped_xauc", groups, ranked),
                ("xauc", 0, ranked),
            ):
                if group is not None and target is not None and name in METRICS[kind]:
                    self.pairs[task.name][name].add(rows_of(group, target, own))

    def _slices_of(self, rows: pa.Table, name: str) -> list[tuple[_Slice, np.ndarray]]:
        values, known, found = Column.of(rows, name).id().fill_null(MISSING).dictionary_encode(), self.slices[name], []
        for code, members in split_by_group(np.arange(len(rows)), values.indices.to_numpy()):
            value = self.wanted.slices[name].get(text := values.dictionary[code].as_py(), text)
            value = value if value in known or len(known) < MOST_SLICES else OTHERS
            if value not in known:
                known[value] = _Slice({task.name: metrics_for(task, SLICE_BINS) for task in self.tasks})
            known[value].rows += len(members)
            found.append((known[value], members))
        return found

    def result(self) -> dict[str, Any]:
        """`metrics` has those that the rows define."""
        found = {
            task: own.result() | {name: each.result() for name, each in self.pairs[task].items()}
            for task, own in self.overall.items()
        }
        slices = {
            name: {
                value: {"rows": own.rows} | self._named({task: each.result() for task, each in own.tasks.items()})
                for value, own in sorted(values.items())
            }
            for name, values in self.slices.items()
        }
        return {"metrics": self._named(found), "slices": slices, "eval_rows": self.rows}

    def _named(self, found: Mapping[str, Mapping[str, float | None]]) -> dict[str, float]:
        main = self.tasks.main
        named = {name: found[main.name].get(name) for name in METRICS[main.loss.kind]}
        for task in self.tasks if len(self.tasks) > 1 else ():
            named |= {f"{name}/{task.name}": found[task.name].get(name) for name in task.reported}
        return {name: value for name, value in named.items() if value is not None}
