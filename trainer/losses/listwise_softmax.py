"""The listwise softmax loss of learning to rank (ListNet's top-one loss; Cao et al., 2007), and its metric.

    model: {type: deepfm, loss: {type: listwise_softmax, session: request_id}}

A list is made of the rows of one session that share a batch and a rank. Rows are read in the order of the
input, so a session's rows should be next to each other there. A list that crosses the end of a batch, of a rank's slice
or of a micro-batch of `train.accumulate` is learnt as two. The metric has no such limit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from trainer.losses.cross_entropy import BinaryCrossEntropy
from trainer.losses.jrc import session_cross_entropies
from trainer.losses.registry import LossFunction, register_loss
from trainer.metrics.group_rows import GroupedMetric, to_records
from trainer.metrics.registry import ScoredRows, register_metric

if TYPE_CHECKING:
    from torch import Tensor


@register_loss
@dataclass(frozen=True)
class ListwiseSoftmax(LossFunction):
    """For each positive row, -log of its share of a softmax over the scores of its session."""

    name = "listwise_softmax"
    metrics = ("session_ndcg",)
    needs_whole_sessions = True

    alpha: float | None
    """The weight of a binary cross-entropy that is mixed in, by default 0.5. The listwise term has 1 - alpha.

    The softmax is the same for any shift of a session's scores. So with 0 the scores only order rows: they are not
    probabilities, and the gate may find their log loss worse than a constant's.
    """
    session: str

    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        assert sessions is not None
        alpha = 0.5 if self.alpha is None else self.alpha
        listwise = session_cross_entropies(outputs, sessions, counted=weights > 0)[:, 0] @ (labels * weights)
        return alpha * BinaryCrossEntropy()(outputs, labels, weights) + (1 - alpha) * listwise


@register_metric
class SessionNdcg(GroupedMetric):
    """The NDCG of each session's whole list, averaged over the sessions that have both a positive and a negative."""

    kinds = ("binary",)
    reports = {"session_ndcg": "higher"}  # noqa: RUF012
    needs = ("sessions",)

    def add(self, rows: ScoredRows) -> None:
        assert rows.sessions is not None
        self.buffer.add(to_records(rows.sessions, rows.labels, rows.logits))

    def sum_groups(self, records: np.ndarray) -> tuple[float, float]:
        ndcgs = _ndcg_by_session(records)
        return float(ndcgs.sum()), len(ndcgs)


def _ndcg_by_session(records: np.ndarray) -> np.ndarray:
    """Rows whose scores tie share their positions' discounts, so the order of the input cannot help a model."""
    records = records[np.lexsort((-records["score"], records["group"]))]
    labels, scores = records["target"], records["score"]
    _, starts, sessions, sizes = np.unique(records["group"], return_index=True, return_inverse=True, return_counts=True)
    positions = np.arange(len(records)) - starts[sessions]
    discounts = 1 / np.log2(positions + 2)

    ties = np.cumsum((positions == 0) | (scores != np.roll(scores, 1))) - 1
    shared_discounts = (np.bincount(ties, discounts) / np.bincount(ties))[ties]
    positives = np.bincount(sessions, labels)
    dcg = np.bincount(sessions, labels * shared_discounts)
    ideal_dcg = np.bincount(sessions, discounts * (positions < positives[sessions]))
    has_both_labels = (positives > 0) & (positives < sizes)
    return dcg[has_both_labels] / ideal_dcg[has_both_labels]
