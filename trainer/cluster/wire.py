"""Vectors and gradients as they travel between trainers and servers."""

import numpy as np
import torch
from torch import Tensor

Wired = tuple[np.ndarray, np.ndarray | None]
"""Rows, and if they are float16 the scale of each."""


def wired(rows: Tensor, half: bool) -> Wired:
    """Each row is divided by its largest value, as most gradients are too small for float16 as they are."""
    if not half:
        return rows.numpy(), None
    scales = rows.abs().amax(1, keepdim=True).clamp_min_(torch.finfo(torch.float32).tiny)
    return (rows / scales).half().numpy(), scales.numpy()


def unwired(rows: np.ndarray, scales: np.ndarray | None) -> Tensor:
    """A copy, since what Ray delivers is read-only."""
    values = torch.from_numpy(rows.copy())
    return values if scales is None else values.float().mul_(torch.from_numpy(scales.copy()))
