"""Encodes vectors and gradients for their way between trainers and servers, in float32 or float16."""

import numpy as np
import torch
from torch import Tensor

EncodedRows = tuple[np.ndarray, np.ndarray | None]
"""Values [rows, dim] and, if those are float16, the scale of each row [rows, 1]."""


def encode_rows(rows: Tensor, fp16: bool) -> EncodedRows:
    """Returns the rows as NumPy arrays. For `fp16` each is scaled to at most 1, or most gradients would underflow."""
    if not fp16:
        return rows.numpy(), None
    scales = rows.abs().amax(1, keepdim=True).clamp_min_(torch.finfo(torch.float32).tiny)
    return (rows / scales).half().numpy(), scales.numpy()


def decode_rows(encoded: EncodedRows) -> Tensor:
    """Returns the rows as a new float32 tensor. It copies them, since arrays from Ray are read-only."""
    values, scales = encoded
    rows = torch.from_numpy(values.copy())
    return rows if scales is None else rows.float().mul_(torch.from_numpy(scales.copy()))
