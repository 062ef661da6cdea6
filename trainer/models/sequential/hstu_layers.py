"""The HSTU layer (Zhai et al., 2024), in the form of the paper's experiments and in that of production."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu
from torch.utils.checkpoint import checkpoint

from trainer.models.attention.dispatch import attention
from trainer.models.attention.masks import TIME_BUCKETS, AttentionMask, RelativeBias

EPSILON = 1e-6


def run(layer: Callable[..., Tensor], recompute: bool, *inputs: Any) -> Tensor:
    """With `recompute` only its inputs are kept, and the backward pass runs it again."""
    return checkpoint(layer, *inputs, use_reentrant=False) if recompute and torch.is_grad_enabled() else layer(*inputs)


class ResearchLayer(nn.Module):
    """`longest` divides the attention. It is a constant, or a score would depend on its batch."""

    def __init__(self, width: int, heads: int, head_dim: int, dropout: float, longest: int) -> None:
        super().__init__()
        self.heads, self.longest, self.dropout = heads, longest, nn.Dropout(dropout)
        self.project, self.output = (
            nn.Linear(width, 4 * heads * head_dim, bias=False),
            nn.Linear(heads * head_dim, width),
        )
        self.by_place, self.by_time = (
            nn.Parameter(torch.randn(size) * 0.02) for size in (2 * longest - 1, TIME_BUCKETS)
        )
        nn.init.normal_(self.project.weight, std=0.02)
        nn.init.xavier_uniform_(self.output.weight)

    def forward(self, tokens: Tensor, mask: AttentionMask, times: Tensor, asked: Tensor) -> Tensor:
        projected = silu(self.project(layer_norm(tokens, tokens.shape[1:], eps=EPSILON)))
        u, v, q, k = projected.unflatten(1, (4, self.heads, -1)).unbind(1)
        attended = attention(
            q, k, v, mask, 1, self.longest, RelativeBias(self.by_place, self.by_time, times, asked)
        ).flatten(1)
        return tokens + self.output(self.dropout(u.flatten(1) * layer_norm(attended, attended.shape[1:], eps=EPSILON)))


class ProductionLayer(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int, dropout: float, longest: int) -> None:
        super().__init__()
        self.heads, self.scale, self.longest, self.dropout = heads, head_dim**-0.5, longest, nn.Dropout(dropout)
        self.before, self.after = nn.LayerNorm(width, EPSILON), nn.LayerNorm(heads * head_dim, EPSILON)
        self.project = nn.Linear(width, 4 * heads * head_dim)
        self.output = nn.Linear(3 * heads * head_dim, width, bias=False)
        for weight in (self.project.weight, self.output.weight):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, tokens: Tensor, mask: AttentionMask) -> Tensor:
        u, v, q, k = self.project(self.before(tokens)).unflatten(1, (4, self.heads, -1)).unbind(1)
        u, attended = silu(u).flatten(1), attention(q, k, v, mask, self.scale, self.longest, None).flatten(1)
        return tokens + self.output(self.dropout(torch.cat([u, attended, u * self.after(attended)], 1)))
