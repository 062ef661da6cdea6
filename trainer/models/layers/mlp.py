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
        self.norm, self.slope = nn.BatchNorm1d(width, eps=1e-8, affine=False), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        above = self.norm(values).sigmoid()
        return values * (above + (1 - above) * self.slope)


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda _: nn.ReLU(),
    "prelu": nn.PReLU,
    "dice": Dice,
    "gelu": lambda _: nn.GELU(),
    "silu": lambda _: nn.SiLU(),
    "tanh": lambda _: nn.Tanh(),
}
NORMS: dict[str, Callable[[int], nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class Mlp(nn.Sequential):
    """[batch, sizes[0]] to [batch, width]. A layer is linear, norm, activation, dropout; `outputs` is just linear.

    Embeddings start small. Under torch's first weights and biases, they are lost after three layers or so, and a task
    can stay at chance for hundreds of steps. So by default the weights are He's, and the biases 0.
    """

    def __init__(
        self,
        *sizes: int,
        outputs: int | None = None,
        activation: str = "relu",
        norm: str = "none",
        dropout: float = 0,
        he: bool = True,
    ) -> None:
        super().__init__()
        for inputs, width in pairwise(sizes):
            self.append(layer := OneDnnLinear(inputs, width))
            if he:
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
            self.extend([NORMS[norm](width)] if norm in NORMS else [])
            self.append(ACTIVATIONS[activation](width))
            self.extend([nn.Dropout(dropout)] if dropout else [])
        self.extend([nn.Linear(sizes[-1], outputs)] if outputs else [])
        self.width = outputs or sizes[-1]
