"""The options of a stack of attention layers, and activation checkpointing for its layers."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from features.runtime.sections import Section


class StackConfig(Section):
    """The options that all sequential models share."""

    layers: PositiveInt = 2
    """The number of attention layers."""
    heads: PositiveInt = 1
    """The number of attention heads in each layer."""
    head_dim: int | None = Field(None, gt=0, le=256)
    """The width of each head. If unset, it is the width of a token divided by `heads`."""
    stochastic_length: float | None = Field(None, gt=1, le=2)
    """The exponent alpha of Stochastic Length, which shortens long histories at random to speed up training.

    With N the maximum length, a history of n events stays whole with probability N^alpha / n^2, and otherwise keeps its
    latest N^(alpha/2) events. If unset, no history is shortened. It may change between jobs.
    """
    recompute: bool = False
    """Whether to use activation checkpointing, which saves memory by running each layer again for its gradient.

    It may change between jobs.
    """

    def head_dim_for(self, width: int) -> int:
        """Returns `head_dim`, or else `width / heads`. Raises `ValueError` if that is fractional or over 256."""
        if not self.head_dim and (width % self.heads or width > 256 * self.heads):
            raise ValueError(
                f"a width of {width} does not divide into {self.heads} equal heads of up to 256. Set head_dim."
            )
        return self.head_dim or width // self.heads


def run_uncompiled(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls the function outside `torch.compile`, which would compile an attention anew for each batch's lengths."""
    if torch.compiler.is_compiling():  # as a decorator, `disable` would import the compiler into every process
        return torch.compiler.disable(function)(*inputs)
    return function(*inputs)


def run_layer(layer: Callable[..., Tensor], *inputs: Any, recompute: bool) -> Tensor:
    """Calls the layer. With `recompute` only its inputs are saved, and the backward pass runs it again."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)
