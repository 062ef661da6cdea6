"""The metrics of one binary task, in bounded memory."""

import numpy as np

from trainer.metrics import probabilities

MOST_BINS = 2**21


class BinaryMetrics:
    """Counts the positives and negatives at each distinct float32 logit, which gives the exact AUC.

    Past `most_bins` of them it drops the logits' last bits, one at a time. The bins are thus finest where the scores
    are, however rare the positives, which even bins of probability are not.
    """

    def __init__(self, most_bins: int = MOST_BINS) -> None:
        self.most_bins, self.dropped_bits = most_bins, 0
        self.bins, self.counts = np.empty(0, np.int32), np.empty((2, 0))
        self.unmerged, self.unmerged_rows = list[tuple[np.ndarray, np.ndarray]](), 0
        self.rows, self.sums = 0, np.zeros(6)

    def add(self, labels: np.ndarray, logits: np.ndarray) -> None:
        positive, chances = labels == 1, probabilities(logits)
        losses, errors = np.logaddexp(0, np.where(positive, -logits, logits).astype(np.float64)), chances - labels
        parts = (positive, losses, chances, np.abs(errors), np.square(errors), (logits > 0) == positive)
        self.rows, self.sums = self.rows + len(labels), self.sums + [part.sum() for part in parts]
        bits = logits.astype(np.float32).view(np.int32)
        self.unmerged.append((np.where(bits < 0, -(bits & (2**31 - 1)), bits), positive))  # these rise with the logits
        self.unmerged_rows += len(labels)
        if self.unmerged_rows > self.most_bins:
            self._merge()

    def _merge(self) -> None:
        bins = np.concatenate([self.bins, *(own >> self.dropped_bits for own, _ in self.unmerged)])
        counts = np.concatenate([self.counts, *(np.stack([~own, own]) for _, own in self.unmerged)], axis=1)
        order = np.argsort(bins)
        bins, counts, self.unmerged, self.unmerged_rows = bins[order], counts[:, order], [], 0
        while len(starts := np.flatnonzero(np.append(True, bins[1:] != bins[:-1]))) > self.most_bins:
            bins, self.dropped_bits = bins >> 1, self.dropped_bits + 1
        self.bins, self.counts = bins[starts], np.add.reduceat(counts, starts, axis=1)

    def result(self) -> dict[str, float]:
        """Those that these rows define."""
        if not self.rows:
            return {}
        self._merge()
        rate, loss, predicted, mae, mse, accuracy = (self.sums / self.rows).tolist()
        found = {"logloss": loss, "mae": mae, "mse": mse, "accuracy": accuracy}
        if not 0 < rate < 1:
            return found
        negatives, positives = self.counts[:, ::-1]  # the highest score first
        above, hits = negatives.cumsum(), positives.cumsum()
        return {
            "auc": float(1 - positives @ (above - negatives / 2) / hits[-1] / above[-1]),
            "pr_auc": float(positives @ (hits / (hits + above)) / hits[-1]),
            "ne": float(-loss / (rate * np.log(rate) + (1 - rate) * np.log1p(-rate))),
            "calibration": predicted / rate,
        } | found
