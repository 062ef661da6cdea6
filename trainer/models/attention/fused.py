"""HSTU's attention on a GPU: schedules and launches `triton_kernels`. This imports only torch and Triton."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from trainer.batch.uploads import upload
from trainer.models.attention.masks import BUCKET_EDGES, AttentionMask, RelativeBias
from trainer.models.attention.triton_kernels import BIAS_COPIES, key_block_kernel, query_block_kernel

MAX_HEAD_DIM = 256
NO_WINDOW = 2**30
"""A window longer than any sequence, which the kernels get when there is none."""

Stage = Literal["forward", "grad_q", "grad_kv"]


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, max_length: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, head_dim], and so is the result. Sums are in float32."""
    if max(q.shape[2], v.shape[2]) > MAX_HEAD_DIM:
        raise ValueError(f"A head may be up to {MAX_HEAD_DIM} wide.")
    bias_weights = (bias.position_bias.float(), bias.time_bias.float()) if bias else (None, None)
    times = (bias.key_times.contiguous(), bias.query_times.contiguous()) if bias else (None, None)
    qkv = (_to_kernel_layout(tensor.to(v.dtype)) for tensor in (q, k, v))
    out = _FusedAttention.apply(_AttentionConstants(mask, float(scale), max_length, *times), *qkv, *bias_weights)
    return out if out.shape == v.shape else out[..., : v.shape[2]]


def _to_kernel_layout(tokens: Tensor) -> Tensor:
    """Pads each head to a power of two, and makes a token's heads adjacent. A slice of a projection needs no copy."""
    head_dim = tokens.shape[2]
    if padding := max(16, triton.next_power_of_2(head_dim)) - head_dim:
        tokens = torch.nn.functional.pad(tokens, (0, padding))
    return tokens if tokens.stride()[1:] == (tokens.shape[2], 1) else tokens.contiguous()


class _AttentionConstants(NamedTuple):
    """The attention's arguments that have no gradient."""

    mask: AttentionMask
    scale: float
    max_length: int
    key_times: Tensor | None
    query_times: Tensor | None


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: _AttentionConstants, *inputs: Any) -> Tensor:
        """`inputs` are Q, K, V [tokens, heads, head_dim] and the position and time biases. The result is like V."""
        ctx.save_for_backward(*inputs)
        ctx.constants = constants
        v = inputs[2]
        out = v.new_empty(v.shape)
        _launch("forward", (None, out, None, None), inputs, constants)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *biases = inputs = ctx.saved_tensors
        grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        partial_sums = [None if bias is None else bias.new_zeros(BIAS_COPIES.value, len(bias)) for bias in biases]
        grad_out = grad_out.to(v.dtype).contiguous()
        _launch("grad_q", (grad_out, grad_q, *partial_sums), inputs, ctx.constants)
        _launch("grad_kv", (grad_out, grad_k, grad_v), inputs, ctx.constants)
        grad_biases = (None if sums is None else sums.sum(0) / (2 * ctx.constants.max_length) for sums in partial_sums)
        return None, grad_q, grad_k, grad_v, *grad_biases


class Tiling(NamedTuple):
    """The block sizes and launch options of a kernel."""

    block: int
    """How many tokens a program computes results for."""
    step: int
    """How many other tokens it loads at a time."""
    warps: int
    stages: int


def tilings(head_dim: int, item_bytes: int, has_bias: bool) -> Iterator[Tiling]:
    """Yields the preferred tiling, and then tilings that need less shared memory."""
    if item_bytes == 2 and head_dim <= 128 and not has_bias:
        yield Tiling(128, 64, 8, 3)
    if head_dim * item_bytes <= 256:
        yield Tiling(64, 32, 4, 1 if has_bias else 2)
    if head_dim * item_bytes <= 512:
        yield Tiling(32, 32, 4, 1)
    yield Tiling(16, 16, 4, 1)


_oversized_variants = set[tuple[Any, ...]]()
"""The compiled variants that have needed more shared memory than their device has."""


def _launch(
    stage: Stage, buffers: tuple[Tensor | None, ...], inputs: tuple[Any, ...], constants: _AttentionConstants
) -> None:
    """Runs a stage with the first tiling that fits the device's shared memory, which only the compiler can tell.

    `buffers` are the kernel's arguments before `q`: the output's gradient, and the tensors that it writes.
    """
    q, k, v, position_bias, time_bias = inputs
    mask, scale, max_length, key_times, query_times = constants
    heads = q.shape[1]
    has_bias = position_bias is not None
    is_half = v.element_size() == 2
    arguments = (
        *(*buffers, q, k, v, q.stride(0), k.stride(0), v.stride(0)),
        *(position_bias, time_bias, key_times, query_times, _bucket_edges(q.device) if has_bias else None),
        *(heads, mask.context_length, mask.window or NO_WINDOW, mask.always_visible, max_length, scale),
    )
    options = {"DQ": q.shape[2], "DV": v.shape[2], "BIAS": has_bias, "APPROXIMATE": is_half}
    # Where torch may not round to TF32, three TF32 products keep float32's accuracy on the tensor cores.
    float32_precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
    options["PRECISION"] = None if is_half else float32_precision
    if stage == "grad_kv":
        kernel = key_block_kernel
    else:
        kernel = query_block_kernel
        options["BACKWARD"] = stage == "grad_q"

    for tiling in tilings(max(q.shape[2], v.shape[2]), v.element_size(), has_bias):
        variant = (stage, tiling, q.device, *options.values())
        if variant in _oversized_variants:
            continue
        schedule = _schedule(mask, tiling.block, q.device)
        sizes = {"BLOCK": tiling.block, "STEP": tiling.step, "num_warps": tiling.warps, "num_stages": tiling.stages}
        try:
            with torch.cuda.device_of(q):
                kernel[(len(schedule) * heads,)](*arguments, schedule, **options, **sizes)
            return
        except triton.OutOfResources:
            _oversized_variants.add(variant)
    raise ValueError(f"{q.device} has too little shared memory for heads of {q.shape[2]}. Lower model.head_dim.")


@lru_cache(16)
def _schedule(mask: AttentionMask, block_size: int, device: torch.device) -> Tensor:
    """Returns [blocks, 4], with a row for each block of tokens.

    A row holds the first token, the length and the history end of the block's sequence, and the block's index there.
    The longest sequence comes first. A sequence's blocks run together, and so share its keys in the L2 cache.
    """
    order = mask.lengths.argsort(descending=True, stable=True)
    block_counts = (mask.lengths[order] + block_size - 1) // block_size
    sequence_of_block = torch.repeat_interleave(block_counts)
    block_indices = torch.arange(len(sequence_of_block)) - (block_counts.cumsum(0) - block_counts)[sequence_of_block]
    sequences = torch.stack([mask.offsets[:-1], mask.lengths, mask.lengths - mask.candidate_counts], 1)
    return upload(torch.cat([sequences[order[sequence_of_block]], block_indices[:, None]], 1).int(), device)


@cache
def _bucket_edges(device: torch.device) -> Tensor:
    return upload(torch.tensor(BUCKET_EDGES), device)
