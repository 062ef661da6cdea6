"""Cross-entropy, of one logit for a 0/1 label or of a softmax over classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.losses.registry import LossFunction, register_loss

if TYPE_CHECKING:
    from torch import Tensor


@register_loss
@dataclass(frozen=True)
class BinaryCrossEntropy(LossFunction):
    """The default loss."""

    name = "binary_cross_entropy"

    label_smoothing: float = 0

    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        if self.label_smoothing:
            labels = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        return binary_cross_entropy_with_logits(outputs[:, 0], labels, weights, reduction="sum")


@register_loss
@dataclass(frozen=True)
class SoftmaxCrossEntropy(LossFunction):
    """For a label that is a class from 0 to `classes` - 1."""

    name = "softmax_cross_entropy"
    output_per_class = True

    label_smoothing: float
    classes: int

    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, labels.long(), reduction="none", label_smoothing=self.label_smoothing) @ weights
