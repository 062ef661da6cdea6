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
    heads: PositiveInt = 1
    head_dim: int | None = Field(None, gt=0, le=256)
    stochastic_length: float | None = Field(None, gt=1, le=2)
    recompute: bool = False

    def head_dim_for(self, width: int) -> int:
        """Returns `head_dim`, or else `width / heads`. Raises `ValueError` if that is fractional or over 256."""
        if not self.head_dim and (width % self.heads or width > 256 * self.heads):
            raise ValueError(
                f"{self.heads} heads do not share a width of {width} evenly, up to 256 each. Give head_dim."
            )
        return self.head_dim or width // self.heads


def run_layer(layer: Callable[..., Tensor], *inputs: Any, recompute: bool) -> Tensor:
    """Calls the layer. With `recompute` only its inputs are saved, and the backward pass runs it again."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)
