"""The float16 format of vectors and gradients."""

import numpy as np
import torch

from trainer.cluster.wire import decode_rows, encode_rows


def test_half_precision_keeps_rows_that_are_tiny_huge_or_zero():
    rows = torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-12], [1], [1e9], [0]])
    assert encode_rows(rows, True)[0].dtype == np.float16
    assert ((decode_rows(encode_rows(rows, True)) - rows).abs() <= rows.abs().amax(1, keepdim=True) / 2048).all()
