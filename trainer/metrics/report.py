"""All the metrics of some scored rows: by task, by group and by slice."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from features.ragged import grouped
from features.values import Column
from trainer.data.columns import group_keys, numbers
from trainer.examples import binary_labels
from trainer.metrics.binary import BinaryMetrics
from trainer.metrics.pairs import GroupedAgreement, SampledAgreement, rows_of
from trainer.settings import MetricColumns

NAMES = ("auc", "logloss", "pr_auc", "gauc", "ne", "calibration", "xauc", "grouped_xauc", "mae", "mse", "accuracy")
MOST_SLICES, SLICE_BINS = 100, 2**16
MISSING, OTHERS = "(missing)", "(others)"


class Report:
    """With several tasks, each metric is named `<metric>/<label>`."""

    def __init__(self, tasks: Sequence[str], wanted: MetricColumns) -> None:
        self.wanted, self.rows = wanted, 0
        self.overall = {task: BinaryMetrics() for task in tasks}
        self.pairs: dict[str, dict[str, GroupedAgreement | SampledAgreement]] = {
            task: {"gauc": GroupedAgreement(), "grouped_xauc": GroupedAgreement(), "xauc": SampledAgreement()}
            for task in tasks
        }
        self.slices: dict[str, dict[str, dict[str, BinaryMetrics]]] = {name: {} for name in wanted.slices}

    @property
    def columns(self) -> list[str]:
        return [*self.overall, *filter(None, (self.wanted.group, self.wanted.target)), *self.slices]

    def add(self, rows: pa.Table, logits: Mapping[str, np.ndarray]) -> None:
        self.rows += len(rows)
        groups = group_keys(rows, self.wanted.group) if self.wanted.group else None
        targets = numbers(rows, self.wanted.target) if self.wanted.target else None
        slices = [each for name in self.slices for each in self._slices_of(rows, name)]
        for task, own in logits.items():
            labels = binary_labels(rows, task)
            self.overall[task].add(labels, own)
            for metrics, members in slices:
                metrics[task].add(labels[members], own[members])
            for name, group, target in (
                ("gauc", groups, labels),
                ("grouped_xauc", groups, targets),
                ("xauc", 0, targets),
            ):
                if group is not None and target is not None:
                    self.pairs[task][name].add(rows_of(group, target, own))

    def _slices_of(self, rows: pa.Table, name: str) -> list[tuple[dict[str, BinaryMetrics], np.ndarray]]:
        values, known, found = Column.of(rows, name).id().fill_null(MISSING).dictionary_encode(), self.slices[name], []
        for code, members in grouped(np.arange(len(rows)), values.indices.to_numpy()):
            value = self.wanted.slices[name].get(text := values.dictionary[code].as_py(), text)
            value = value if value in known or len(known) < MOST_SLICES else OTHERS
            if value not in known:
                known[value] = {task: BinaryMetrics(SLICE_BINS) for task in self.overall}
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
                value: {"rows": next(iter(own.values())).rows} | _named({t: each.result() for t, each in own.items()})
                for value, own in sorted(values.items())
            }
            for name, values in self.slices.items()
        }
        return {"metrics": _named(found), "slices": slices, "eval_rows": self.rows}


def _named(tasks: Mapping[str, Mapping[str, float | None]]) -> dict[str, float]:
    return {
        name if len(tasks) == 1 else f"{name}/{task}": value
        for task, own in tasks.items()
        for name in NAMES
        if (value := own.get(name)) is not None
    }
