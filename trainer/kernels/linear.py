"""A linear layer whose products go to oneDNN. On AMD processors torch's default, MKL, is slower."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.kernels.dispatch import can_use_kernel

LEAST_WEIGHTS = 8192


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        wide = self.weight.numel() >= LEAST_WEIGHTS and input.dim() == 2 and self.bias is not None
        if wide and can_use_kernel(input) and torch.backends.mkldnn.is_available():
            return _ByOneDnn.apply(input, self.weight, self.bias)
        return super().forward(input)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _ByOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        rows, weight = context.saved_tensors
        of_rows = _product(gradient, weight.T.contiguous()) if context.needs_input_grad[0] else None
        return of_rows, (rows.T @ gradient).T, gradient.sum(0)
