"""The metrics of tasks that are not binary."""

import numpy as np


class NumberMetrics:
    def __init__(self) -> None:
        self.rows, self.sums = 0, np.zeros(2)

    def add(self, labels: np.ndarray, values: np.ndarray) -> None:
        errors = values.astype(np.float64) - labels
        self.rows, self.sums = self.rows + len(labels), self.sums + np.array([errors @ errors, np.abs(errors).sum()])

    def result(self) -> dict[str, float]:
        return dict(zip(("mse", "mae"), (self.sums / self.rows).tolist(), strict=True)) if self.rows else {}


class ClassMetrics:
    def __init__(self) -> None:
        self.rows, self.sums = 0, np.zeros(2)

    def add(self, labels: np.ndarray, logits: np.ndarray) -> None:
        true, logits = labels.astype(np.int64), logits.astype(np.float64)
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(true)), true]
        self.rows, self.sums = (
            self.rows + len(true),
            self.sums + np.array([losses.sum(), (logits.argmax(1) == true).sum()]),
        )

    def result(self) -> dict[str, float]:
        return dict(zip(("logloss", "accuracy"), (self.sums / self.rows).tolist(), strict=True)) if self.rows else {}
