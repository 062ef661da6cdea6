from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from trainer.kernels.linear import Linear


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers between the sizes, each followed by a ReLU."""
    return nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (Linear(*pair), nn.ReLU())))


def logit_mlp(inputs: int, hidden: Sequence[int]) -> nn.Sequential:
    """[batch, inputs] to [batch]."""
    return nn.Sequential(*mlp(inputs, *hidden), nn.Linear([inputs, *hidden][-1], 1), nn.Flatten(0))
