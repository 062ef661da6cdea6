"""The reference: every sequence padded to the longest, and whole matrices. This needs torch alone."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from trainer.models.attention.masks import BUCKET_WIDTH, TIME_BUCKETS, AttentionMask, RelativeBias


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, longest: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, width], and so is the result."""
    number = torch.arange(int(mask.lengths.max()), device=q.device)
    real = number < mask.lengths.to(q.device)[:, None]
    end = (mask.lengths - mask.candidates).to(q.device)[:, None, None]

    def padded(tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*real.shape, *tokens.shape[1:]).index_put((real,), tokens)

    i, j = torch.minimum(number[:, None], end), number
    near = (j > i - mask.window) | (j < mask.always_seen) | (mask.window == 0)
    seen = (number[:, None] == j) | ((j < end) & ((i < mask.contextual) | ((j <= i) & near)))

    scores = torch.einsum("bihd,bjhd->bhij", padded(q) * scale, padded(k))
    if bias:
        gaps = (padded(bias.asked)[:, :, None] - padded(bias.times)[:, None]).abs().clamp(min=1)
        buckets = (gaps.double().log() / BUCKET_WIDTH).long().clamp(max=TIME_BUCKETS - 1)
        scores = scores + (bias.by_place[i.mT - i + longest - 1] + bias.by_time[buckets])[:, None]
    return torch.einsum("bhij,bjhd->bihd", silu(scores) * seen[:, None], padded(v))[real] / longest
