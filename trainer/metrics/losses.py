"""The losses. Each takes a task's outputs [rows, outputs], its labels and the rows' weights, and gives their sum."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid

from trainer.config.sections.tasks import Loss


def task_loss(loss: Loss, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
    if loss.type == "binary_cross_entropy":
        smoothed = labels * (1 - loss.label_smoothing) + loss.label_smoothing / 2 if loss.label_smoothing else labels
        return binary_cross_entropy_with_logits(outputs[:, 0], smoothed, weights, reduction="sum")
    if loss.type == "l2":
        return (outputs[:, 0] - labels).square() @ weights
    if loss.type == "focal":
        return focal(outputs[:, 0], labels, loss.gamma, loss.alpha) @ weights
    by_class = cross_entropy(outputs, labels.long(), reduction="none", label_smoothing=loss.label_smoothing)
    if loss.type == "softmax_cross_entropy":
        return by_class @ weights
    assert sessions is not None
    alpha = 0.5 if loss.alpha is None else loss.alpha
    return (alpha * by_class + (1 - alpha) * within_sessions(outputs, labels, sessions, weights > 0)) @ weights


def focal(logits: Tensor, labels: Tensor, gamma: float, alpha: float | None) -> Tensor:
    """Lin et al. (2017): -(1 - p)^gamma log p, where p is the chance given to the true label."""
    margins = logits * (2 * labels - 1)
    losses = -(gamma * logsigmoid(-margins)).exp() * logsigmoid(margins)
    return losses if alpha is None else losses * torch.where(labels == 1, alpha, 1 - alpha)


def within_sessions(outputs: Tensor, labels: Tensor, sessions: Tensor, counted: Tensor) -> Tensor:
    """JRC's ranking part (Sheng et al., 2023): among its session's rows, a row's logit for its label should stand out.

    `sessions` are numbers below the count of rows. A row that is not `counted` is alone in its own.
    """
    rows = len(outputs)
    groups = torch.where(counted, sessions, rows + torch.arange(rows, device=outputs.device))[:, None].expand(-1, 2)
    highest = outputs.new_full((2 * rows, 2), -torch.inf).scatter_reduce(0, groups, outputs.detach(), "amax")
    shifted = outputs - highest.gather(0, groups)
    sums = outputs.new_zeros(2 * rows, 2).scatter_add(0, groups, shifted.exp()).gather(0, groups)
    return (sums.log() - shifted).gather(1, labels.long()[:, None])[:, 0]
