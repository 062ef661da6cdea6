"""The metrics of a task whose label is 0 or 1, in bounded memory."""

from typing import Self

import numpy as np

from trainer.metrics.registry import Metric, ScoredRows, register_metric

MAX_BINS = 2**21
SLICE_BINS = 2**16
"""The bin limit for one value of a slice. It is lower than `MAX_BINS`, as there are many such values."""


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Returns the sigmoid of the logits in float64, without overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


@register_metric
class BinaryMetrics(Metric):
    """Counts the positives and negatives at each distinct float32 logit, which gives the exact AUC.

    Past `max_bins` distinct logits it drops their lowest bits, one at a time. Unlike equal-width probability bins,
    these bins keep their resolution for the tiny scores of a rare label.
    """

    kinds = ("binary",)
    reports = {  # noqa: RUF012
        "auc": "higher",
        "pr_auc": "higher",
        "accuracy": "higher",
        "logloss": "lower",
        "ne": "lower",  # normalised entropy: the log loss over that of always predicting the mean label
        "mae": "lower",
        "mse": "lower",
        "calibration": "neither",  # the mean prediction over the mean label
    }

    def __init__(self, max_bins: int = MAX_BINS) -> None:
        self.max_bins = max_bins
        self.dropped_bits = 0
        self.bins = np.empty(0, np.int32)
        self.counts = np.empty((2, 0))
        """The negatives and the positives in each bin."""
        self.row_count = 0
        self._sums = np.zeros(6)
        """The sums of the labels, log losses, predictions, absolute errors, squared errors and correct guesses."""
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        """Batches that are not in the counts yet: each row's bin, and whether it is positive."""
        self._pending_row_count = 0

    @classmethod
    def for_slice(cls) -> Self:
        return cls(SLICE_BINS)

    def add(self, rows: ScoredRows) -> None:
        labels, logits = rows.labels, rows.logits
        positive = labels == 1
        predictions = probabilities(logits)
        losses = np.logaddexp(0, np.where(positive, -logits, logits).astype(np.float64))
        errors = predictions - labels
        terms = (positive, losses, predictions, np.abs(errors), np.square(errors), (logits > 0) == positive)
        self._sums += np.array([term.sum() for term in terms])
        self.row_count += len(labels)

        bits = logits.astype(np.float32).view(np.int32)
        bins = np.where(bits < 0, -(bits & (2**31 - 1)), bits)  # integers in the same order as the logits
        self._pending.append((bins, positive))
        self._pending_row_count += len(labels)
        if self._pending_row_count > self.max_bins:
            self._merge_pending()

    def merge(self, other: Self) -> None:
        if other.dropped_bits > self.dropped_bits:
            self.bins >>= other.dropped_bits - self.dropped_bits
            self.dropped_bits = other.dropped_bits
        self.bins = np.concatenate([self.bins, other.bins >> (self.dropped_bits - other.dropped_bits)])
        self.counts = np.hstack([self.counts, other.counts])
        self._pending += other._pending
        self._sums += other._sums
        self.row_count += other.row_count
        self._merge_pending()

    def _merge_pending(self) -> None:
        bins = np.concatenate([self.bins, *(batch_bins >> self.dropped_bits for batch_bins, _ in self._pending)])
        counts = np.hstack([self.counts, *(np.stack([~positive, positive]) for _, positive in self._pending)])
        self._pending, self._pending_row_count = [], 0
        if not len(bins):
            return
        order = np.argsort(bins)
        bins, counts = bins[order], counts[:, order]
        while len(starts := np.flatnonzero(np.append(True, bins[1:] != bins[:-1]))) > self.max_bins:
            bins >>= 1
            self.dropped_bits += 1
        self.bins, self.counts = bins[starts], np.add.reduceat(counts, starts, axis=1)

    def result(self) -> dict[str, float]:
        if not self.row_count:
            return {}
        self._merge_pending()
        rate, logloss, mean_prediction, mae, mse, accuracy = (self._sums / self.row_count).tolist()
        means = {"logloss": logloss, "mae": mae, "mse": mse, "accuracy": accuracy}
        if not 0 < rate < 1:
            return means
        negatives, positives = self.counts[:, ::-1]  # the highest score first
        false_positives, true_positives = negatives.cumsum(), positives.cumsum()
        return {
            "auc": float(1 - positives @ (false_positives - negatives / 2) / true_positives[-1] / false_positives[-1]),
            "pr_auc": float(positives @ (true_positives / (true_positives + false_positives)) / true_positives[-1]),
            "ne": float(-logloss / (rate * np.log(rate) + (1 - rate) * np.log1p(-rate))),
            "calibration": mean_prediction / rate,
        } | means
