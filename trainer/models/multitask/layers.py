"""Mixtures of experts, and the towers that multi-task models end in."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class ExpertGate(nn.Module):
    """Mixes experts' outputs by a softmax that depends on the input."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.weights = nn.Linear(width, experts, bias=False)

    def forward(self, values: Tensor, opinions: Sequence[Tensor]) -> Tensor:
        return (self.weights(values).softmax(1)[..., None] * torch.stack(list(opinions), 1)).sum(1)


class MixtureOfExperts(nn.Module):
    """Shared experts, and a gate for each task. Gives each task's [batch, an expert's width]."""

    def __init__(self, width: int, experts: Iterable[nn.Module], tasks: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)
        self.gates = nn.ModuleList(ExpertGate(width, len(self.experts)) for _ in range(tasks))

    def forward(self, values: Tensor) -> list[Tensor]:
        opinions = [expert(values) for expert in self.experts]
        return [gate(values, opinions) for gate in self.gates]


class TaskTowers(nn.ModuleList):
    """Each takes its own task's input. Their outputs lie side by side."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([tower(own) for tower, own in zip(self, inputs, strict=True)], 1)
