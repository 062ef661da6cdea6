"""The reference attention, which pads every sequence and builds whole score matrices. This imports only torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from trainer.models.attention.masks import BUCKET_WIDTH, TIME_BUCKETS, AttentionMask, RelativeBias


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, max_length: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, head_dim], and so is the result."""
    indices = torch.arange(int(mask.lengths.max()), device=q.device)
    is_token = indices < mask.lengths.to(q.device)[:, None]
    history_end = (mask.lengths - mask.candidate_counts).to(q.device)[:, None, None]

    def pad(tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*is_token.shape, *tokens.shape[1:]).index_put((is_token,), tokens)

    i = torch.minimum(indices[:, None], history_end)  # the queries' positions
    j = indices  # the keys' indices
    in_window = (j > i - mask.window) | (j < mask.always_visible) | (mask.window == 0)
    sees_history = (j < history_end) & ((i < mask.context_length) | ((j <= i) & in_window))
    visible = (indices[:, None] == j) | sees_history

    scores = torch.einsum("bihd,bjhd->bhij", pad(q) * scale, pad(k))
    if bias:
        gaps = (pad(bias.query_times)[:, :, None] - pad(bias.key_times)[:, None]).abs().clamp(min=1)
        buckets = (gaps.double().log() / BUCKET_WIDTH).long().clamp(max=TIME_BUCKETS - 1)
        scores = scores + (bias.position_bias[i.mT - i + max_length - 1] + bias.time_bias[buckets])[:, None]
    return torch.einsum("bhij,bjhd->bihd", silu(scores) * visible[:, None], pad(v))[is_token] / max_length
