"""Seeded inputs for every kind of mask, and what an attention makes of them."""

import torch

from trainer.models.attention.masks import TIME_BUCKETS, AttentionMask, RelativeBias

MASKS = {
    "causal": {},
    "candidates": {"candidates": True},
    "contextual": {"candidates": True, "contextual": 3},
    "window": {"window": 20},
    "semi_local": {"candidates": True, "contextual": 2, "window": 17, "first": 5},
}


def inputs(lengths, seed=0, heads=2, widths=(6, 10), biased=False, kind=torch.float32, candidates=False, **options):
    torch.manual_seed(seed)
    lengths = torch.tensor(lengths) + options.get("contextual", 0)
    counts = ((lengths - options.get("contextual", 0) + 1) * torch.rand(len(lengths)) * 0.7).long() * candidates
    tokens, longest = int(lengths.sum()), int(lengths.max()) + 3
    q, k, v = (torch.randn(tokens, heads, width, dtype=kind, requires_grad=True) for width in (widths[0], *widths))
    bias = None
    if biased:
        times = (torch.rand(tokens) * 16).exp().long().cumsum(0) + 1_700_000_000
        weights = (torch.randn(size, dtype=kind, requires_grad=True) for size in (2 * longest - 1, TIME_BUCKETS))
        bias = RelativeBias(*weights, times, times + (torch.rand(tokens) * 8).exp().long() - 1)
    return q, k, v, AttentionMask(lengths, counts, **options), 0.4, longest, bias


def with_gradients(attention, arguments):
    q, k, v, *_, bias = arguments
    out = attention(*arguments)
    towards = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, [q, k, v, *([bias.by_place, bias.by_time] if bias else [])], towards)
