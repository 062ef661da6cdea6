"""Stacks of linear layers, with their norms and activations."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer.kernels.linear import OneDnnLinear


class Dice(nn.Module):
    """A PReLU whose bend is soft, and follows the mean of its input (Zhou et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=1e-8, affine=False)
        self.slope = nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        """[batch, width] -> [batch, width]"""
        gate = self.norm(values).sigmoid()
        return values * (gate + (1 - gate) * self.slope)


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda _: nn.ReLU(),
    "prelu": nn.PReLU,
    "dice": Dice,
    "gelu": lambda _: nn.GELU(),
    "silu": lambda _: nn.SiLU(),
    "tanh": lambda _: nn.Tanh(),
}
"""Each entry makes an activation module from the layer's width."""
NORMS: dict[str, Callable[[int], nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class Mlp(nn.Sequential):
    """[batch, sizes[0]] -> [batch, width], where `width` is `outputs` if given, and else the last size.

    Each hidden layer is linear, norm, activation, dropout. `outputs` adds a last layer that is only linear.

    Embeddings start small. Under torch's initialisation they vanish after about three layers, and a task can stay at
    chance for hundreds of steps. So with `he_init` the hidden layers start with He's weights and zero biases.
    """

    def __init__(
        self,
        *sizes: int,
        outputs: int | None = None,
        activation: str = "relu",
        norm: str = "none",
        dropout: float = 0,
        he_init: bool = True,
    ) -> None:
        super().__init__()
        for input_width, width in pairwise(sizes):
            linear = OneDnnLinear(input_width, width)
            if he_init:
                nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
                nn.init.zeros_(linear.bias)
            self.append(linear)
            if norm in NORMS:
                self.append(NORMS[norm](width))
            self.append(ACTIVATIONS[activation](width))
            if dropout:
                self.append(nn.Dropout(dropout))
        if outputs:
            self.append(nn.Linear(sizes[-1], outputs))
        self.width = outputs or sizes[-1]
