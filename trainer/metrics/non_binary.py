"""The metrics of tasks whose label is a number, or one of more than two classes."""

from typing import Self

import numpy as np

from trainer.metrics.registry import Metric, ScoredRows, register_metric


def class_log_losses(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Returns each row's cross-entropy, from class numbers [rows] and logits [rows, classes]."""
    logits = logits.astype(np.float64)
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels.astype(np.int64)]


class RowMeans(Metric):
    """A base for metrics that are means over the rows."""

    def __init__(self) -> None:
        self.row_count = 0
        self.sums = np.zeros(len(self.reports))
        """In the order of `reports`."""

    def merge(self, other: Self) -> None:
        self.row_count += other.row_count
        self.sums += other.sums

    def result(self) -> dict[str, float]:
        return dict(zip(self.reports, (self.sums / self.row_count).tolist(), strict=True)) if self.row_count else {}


@register_metric
class NumberMetrics(RowMeans):
    """The mean squared and the mean absolute error."""

    kinds = ("number",)
    reports = {"mse": "lower", "mae": "lower"}  # noqa: RUF012

    def add(self, rows: ScoredRows) -> None:
        errors = rows.logits.astype(np.float64) - rows.labels
        self.row_count += len(errors)
        self.sums += np.array([errors @ errors, np.abs(errors).sum()])


@register_metric
class ClassMetrics(RowMeans):
    """The cross-entropy, and the share of the rows whose true class has the highest logit."""

    kinds = ("classes",)
    reports = {"logloss": "lower", "accuracy": "higher"}  # noqa: RUF012

    def add(self, rows: ScoredRows) -> None:
        correct = rows.logits.argmax(1) == rows.labels
        self.row_count += len(correct)
        self.sums += np.array([class_log_losses(rows.labels, rows.logits).sum(), correct.sum()])
