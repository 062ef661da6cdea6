"""The squared error, for a label that is a number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.losses.registry import LossFunction, register_loss

if TYPE_CHECKING:
    from torch import Tensor


@register_loss
@dataclass(frozen=True)
class SquaredError(LossFunction):
    """The model's output is the predicted number itself."""

    name = "l2"
    predicts_number = True

    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        return (outputs[:, 0] - labels).square() @ weights
