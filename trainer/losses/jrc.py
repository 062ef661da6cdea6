"""Joint ranking and calibration (Sheng et al., 2023): cross-entropy, plus a term that ranks the rows of a session."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.losses.registry import LossFunction, register_loss

if TYPE_CHECKING:
    from torch import Tensor


@register_loss
@dataclass(frozen=True)
class JrcLoss(LossFunction):
    """The model gives a logit for each label. A row's logit for its own label should be the highest of its session."""

    name = "jrc"
    output_per_class = True

    alpha: float | None
    """The weight of the cross-entropy, by default 0.5. The ranking term has 1 - alpha."""
    session: str

    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        from torch.nn.functional import cross_entropy

        assert sessions is not None
        alpha = 0.5 if self.alpha is None else self.alpha
        calibration = cross_entropy(outputs, labels.long(), reduction="none")
        ranking = session_cross_entropies(outputs, sessions, weights > 0).gather(1, labels.long()[:, None])[:, 0]
        return (alpha * calibration + (1 - alpha) * ranking) @ weights


def session_cross_entropies(logits: Tensor, sessions: Tensor, counted: Tensor) -> Tensor:
    """Returns -log softmax of each column of the logits [rows, columns], taken over the rows of each session.

    `sessions` [rows] holds session indices below the row count. A row that is not `counted` is a session by itself.
    """
    import torch

    row_count, column_count = logits.shape
    groups = torch.where(counted, sessions, row_count + torch.arange(row_count, device=logits.device))
    groups = groups[:, None].expand(-1, column_count)
    highest = logits.new_full((2 * row_count, column_count), -torch.inf).scatter_reduce(
        0, groups, logits.detach(), "amax"
    )
    shifted = logits - highest.gather(0, groups)
    sums = logits.new_zeros(2 * row_count, column_count).scatter_add(0, groups, shifted.exp()).gather(0, groups)
    return sums.log() - shifted
