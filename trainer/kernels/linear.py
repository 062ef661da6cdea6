"""A linear layer whose matrix products go to oneDNN. On AMD processors torch's default, MKL, is slower."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.kernels.dispatch import can_use_kernel

MIN_WEIGHT_ELEMENTS = 8192
"""A smaller layer stays with torch's default."""


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that trains through oneDNN when both the layer and the batch are large."""

    def forward(self, input: Tensor) -> Tensor:
        """[..., in_features] -> [..., out_features]"""
        is_suitable = self.weight.numel() >= MIN_WEIGHT_ELEMENTS and input.dim() == 2 and self.bias is not None
        if is_suitable and can_use_kernel(input) and torch.backends.mkldnn.is_available():
            return _OneDnnProduct.apply(input, self.weight, self.bias)
        return super().forward(input)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `inputs @ weight.T + bias`. The operator's last three arguments ask for no fused activation."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """[batch, in_features] -> [batch, out_features]"""
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        grad_inputs = _onednn_linear(grad_output, weight.T.contiguous()) if ctx.needs_input_grad[0] else None
        return grad_inputs, (inputs.T @ grad_output).T, grad_output.sum(0)
