"""Chooses the implementation of the attention that suits the device."""

from torch import Tensor

from trainer.models.attention import blocked
from trainer.models.attention.masks import AttentionMask, RelativeBias


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, longest: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, head_dim], and so is the result."""
    if not q.is_cuda:
        return blocked.attention(q, k, v, mask, scale, longest, bias)
    from trainer.models.attention import fused  # Triton comes only with torch's CUDA build

    return fused.attention(q, k, v, mask, scale, longest, bias)
