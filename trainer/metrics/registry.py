"""What a metric of a ranker's task is, and the registry that finds one by its name."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Literal, Self, TypeVar

import numpy as np

TaskKind = Literal["binary", "classes", "number"]
"""A task's label is 0 or 1, one of more than two classes, or any number."""
Better = Literal["higher", "lower", "neither"]
MetricInput = Literal["groups", "targets", "sessions"]
"""An optional field of `ScoredRows`."""

STANDARD_METRICS: dict[TaskKind, tuple[str, ...]] = {
    "binary": (
        "auc",
        "logloss",
        "pr_auc",
        "gauc",
        "ne",
        "calibration",
        "xauc",
        "grouped_xauc",
        "mae",
        "mse",
        "accuracy",
    ),
    "classes": ("logloss", "accuracy"),
    "number": ("mse", "mae", "xauc", "grouped_xauc"),
}
"""What every task of a kind reports, in this order. A task is judged by the first metric.

Any other registered metric is reported for the tasks that list it in `metrics`, or whose loss does.
"""


@dataclass(frozen=True)
class ScoredRows:
    """The rows of a batch that count for one task. Arrays are [rows], or [rows, classes] for class logits."""

    labels: np.ndarray
    logits: np.ndarray
    groups: np.ndarray | None = None
    """The key of `metrics.group_by`, or -1."""
    targets: np.ndarray | None = None
    """The value of `metrics.target`, or NaN. For a task whose label is a number, that label."""
    sessions: np.ndarray | None = None
    """The key of the `session` of the task's loss, or else of `metrics.group_by`, or -1."""
    draws: np.ndarray | None = None
    """Given with `targets`: a random number in [0, 1) that is the row's own, so that any ranks draw the same sample."""


class Metric(ABC):
    """Accumulates one or more figures of one task over batches. Decorate a subclass with `register_metric`."""

    reports: ClassVar[Mapping[str, Better]]
    """The names of its figures, each with the direction in which it improves."""
    kinds: ClassVar[tuple[TaskKind, ...]]
    needs: ClassVar[tuple[MetricInput, ...]] = ()
    """The optional inputs without which the metric is skipped. A metric that needs any is not computed by slice."""

    @classmethod
    def for_slice(cls) -> Self:
        """Returns an accumulator for one value of a slice. There may be hundreds, so it should be small."""
        return cls()

    @abstractmethod
    def add(self, rows: ScoredRows) -> None:
        """Takes in a batch, which may be empty."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Takes in what another rank has accumulated. `other` has been pickled, so its state should be bounded."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """Returns the figures by name, without those that the rows so far do not define."""


MetricClass = TypeVar("MetricClass", bound=type[Metric])
_registered: list[type[Metric]] = []


def register_metric(metric: MetricClass) -> MetricClass:
    """A class decorator that makes a metric's names valid in pipeline files."""
    _registered.append(metric)
    return metric


@cache
def import_all_modules(package: str) -> None:
    """Imports every file of a package, so that the classes in them register themselves."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def registered_metrics(kind: TaskKind | None = None) -> dict[str, type[Metric]]:
    """Returns the class that computes each metric, for one kind of task or for any."""
    import_all_modules("trainer.metrics")
    import_all_modules("trainer.losses")  # a loss's file may bring its own metric
    return {name: metric for metric in _registered if kind is None or kind in metric.kinds for name in metric.reports}
