"""Seeded arguments of HSTU's attention for every kind of mask."""

import torch

from trainer.models.attention.masks import TIME_BUCKETS, AttentionMask, RelativeBias

MASKS = {
    "causal": {},
    "candidates": {"candidates": True},
    "context": {"candidates": True, "context_length": 3},
    "window": {"window": 20},
    "semi_local": {"candidates": True, "context_length": 2, "window": 17, "global_tokens": 5},
}


def attention_arguments(
    lengths, seed=0, heads=2, head_dims=(6, 10), biased=False, dtype=torch.float32, candidates=False, **mask_options
):
    """Returns random `(q, k, v, mask, scale, max_length, bias)` for sequences of these lengths, plus any context.

    `head_dims` is the width of a head in Q and K, and then its width in V.
    """
    torch.manual_seed(seed)
    lengths = torch.tensor(lengths)
    candidate_counts = ((lengths + 1) * torch.rand(len(lengths)) * 0.7).long() * candidates
    mask = AttentionMask(lengths + mask_options.get("context_length", 0), candidate_counts, **mask_options)
    tokens = int(mask.lengths.sum())
    max_length = int(mask.lengths.max()) + 3
    q, k, v = (torch.randn(tokens, heads, dim, dtype=dtype, requires_grad=True) for dim in (head_dims[0], *head_dims))
    bias = None
    if biased:
        key_times = (torch.rand(tokens) * 16).exp().long().cumsum(0) + 1_700_000_000
        weights = (torch.randn(size, dtype=dtype, requires_grad=True) for size in (2 * max_length - 1, TIME_BUCKETS))
        bias = RelativeBias(*weights, key_times, key_times + (torch.rand(tokens) * 8).exp().long() - 1)
    return q, k, v, mask, 0.4, max_length, bias


def output_and_gradients(attention, arguments):
    """The attention's output, and the gradients of Q, K, V and any bias for a fixed gradient of that output."""
    q, k, v, *_, bias = arguments
    inputs = [q, k, v, bias.position_bias, bias.time_bias] if bias else [q, k, v]
    out = attention(*arguments)
    grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, inputs, grad_out)
