"""The attention as Triton kernels, for GPUs. This needs torch and Triton alone.

A program takes a block of one sequence and head, and goes through just the blocks that the mask leaves it. The backward
pass has one kernel by queries and one by keys, so only the bias's gradient needs atomic sums.
"""

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.attention.masks import BUCKET_WIDTH, TIME_BUCKETS, Bias, Mask

if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor

WIDTH, LAST_BUCKET = tl.constexpr(BUCKET_WIDTH), tl.constexpr(TIME_BUCKETS - 1)
WIDEST_HEAD = 256


@triton.jit
def _sequence(offsets: Value, candidates: Value, heads: Value) -> Value:
    """Its first token, its length, where its history ends, and the head."""
    number = tl.program_id(0) // heads
    start = tl.load(offsets + number)
    length = (tl.load(offsets + number + 1) - start).to(tl.int32)
    return start, length, length - tl.load(candidates + number).to(tl.int32), tl.program_id(0) % heads


@triton.jit
def _cells(
    base: Value, start: Value, rows: Value, length: Value, heads: Value, head: Value, D: tl.constexpr, P: tl.constexpr
) -> Value:
    """Pointers to some tokens' vectors of `D` numbers, padded to `P`, and which of them are real."""
    columns = tl.arange(0, P)[None, :]
    pointers = base + (start * heads + head) * D + rows[:, None] * heads * D + columns
    return pointers, (rows[:, None] < length) & (columns < D)


@triton.jit
def _load(
    base: Value, start: Value, rows: Value, length: Value, heads: Value, head: Value, D: tl.constexpr, P: tl.constexpr
) -> Value:
    pointers, real = _cells(base, start, rows, length, heads, head, D, P)
    return tl.load(pointers, real, 0.0)


@triton.jit
def _seen(
    rows: Value, columns: Value, length: Value, end: Value, contextual: Value, window: Value, first: Value
) -> Value:
    i, j = tl.minimum(rows, end)[:, None], columns[None, :]
    behind = (j <= i) & ((j > i - window) | (j < first))
    return (rows[:, None] < length) & ((rows[:, None] == j) | ((j < end) & (behind | (i < contextual))))


@triton.jit
def _bias_places(
    times: Value, asked: Value, start: Value, rows: Value, columns: Value, length: Value, end: Value, longest: Value
) -> Value:
    now, then = tl.load(asked + start + rows, rows < length, 0), tl.load(times + start + columns, columns < length, 0)
    gaps = tl.maximum(tl.abs(now[:, None] - then[None, :]), 1).to(tl.float64)
    # In float32, a long gap could fall in another bucket than it does on a CPU.
    buckets = tl.minimum((tl.log(gaps) / tl.full((1, 1), WIDTH, tl.float64)).to(tl.int32), LAST_BUCKET)
    return tl.minimum(columns, end)[None, :] - tl.minimum(rows, end)[:, None] + longest - 1, buckets


@triton.jit
def by_queries(
    q: Value,
    k: Value,
    v: Value,
    of_out: Value,
    result: Value,
    of_place: Value,
    of_time: Value,
    by_place: Value,
    by_time: Value,
    times: Value,
    asked: Value,
    offsets: Value,
    candidates: Value,
    heads: Value,
    contextual: Value,
    window: Value,
    first: Value,
    longest: Value,
    scale: Value,
    DQ: tl.constexpr,
    PQ: tl.constexpr,
    DV: tl.constexpr,
    PV: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    BIAS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """The result is the output; or `BACKWARD` the gradient of Q, with those of the bias."""
    start, length, end, head = _sequence(offsets, candidates, heads)
    top = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN  # the longest work first
    if top >= length:
        return
    rows = top + tl.arange(0, OWN)
    queries = _load(q, start, rows, length, heads, head, DQ, PQ)
    if BACKWARD:
        of_rows = _load(of_out, start, rows, length, heads, head, DV, PV)
        total = tl.zeros((OWN, PQ), tl.float32)
    else:
        total = tl.zeros((OWN, PV), tl.float32)

    # Three runs of key blocks: those that all see, the history within reach, and the candidates' own.
    low = tl.where(top < contextual, 0, tl.maximum(tl.minimum(top, end) - window + 1, 0)) // OTHER
    high = tl.cdiv(tl.where(top < contextual, end, tl.minimum(top + OWN, end)), OTHER)
    leading, diagonal = tl.minimum(tl.cdiv(first, OTHER), low), tl.maximum(top // OTHER, high)
    within = leading + high - low
    for step in range(within + tl.maximum(tl.cdiv(tl.minimum(top + OWN, length), OTHER) - diagonal, 0)):
        block = step + tl.where(step < leading, 0, tl.where(step < within, low - leading, diagonal - within))
        columns = block * OTHER + tl.arange(0, OTHER)
        keys = _load(k, start, columns, length, heads, head, DQ, PQ)
        values = _load(v, start, columns, length, heads, head, DV, PV)
        seen = _seen(rows, columns, length, end, contextual, window, first)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if BIAS:
            places, buckets = _bias_places(times, asked, start, rows, columns, length, end, longest)
            scores += tl.load(by_place + places, seen, 0.0) + tl.load(by_time + buckets, seen, 0.0)
        gate = tl.sigmoid(scores)
        if BACKWARD:
            of_weights = tl.dot(of_rows, tl.trans(values), input_precision="ieee")
            of_scores = tl.where(seen, of_weights * gate * (1 + scores * (1 - gate)), 0.0)
            if BIAS:
                tl.atomic_add(of_place + places, of_scores / longest, seen, sem="relaxed")
                tl.atomic_add(of_time + buckets, of_scores / longest, seen, sem="relaxed")
            total = tl.dot(of_scores.to(keys.dtype), keys, total, input_precision="ieee")
        else:
            total = tl.dot(tl.where(seen, scores * gate, 0.0).to(values.dtype), values, total, input_precision="ieee")

    if BACKWARD:
        pointers, real = _cells(result, start, rows, length, heads, head, DQ, PQ)
        tl.store(pointers, total * (scale / longest), real)
    else:
        pointers, real = _cells(result, start, rows, length, heads, head, DV, PV)
        tl.store(pointers, total / longest, real)


@triton.jit
def by_keys(
    q: Value,
    k: Value,
    v: Value,
    of_out: Value,
    of_k: Value,
    of_v: Value,
    by_place: Value,
    by_time: Value,
    times: Value,
    asked: Value,
    offsets: Value,
    candidates: Value,
    heads: Value,
    contextual: Value,
    window: Value,
    first: Value,
    longest: Value,
    scale: Value,
    DQ: tl.constexpr,
    PQ: tl.constexpr,
    DV: tl.constexpr,
    PV: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    BIAS: tl.constexpr,
) -> None:
    """The gradients of K and V."""
    start, length, end, head = _sequence(offsets, candidates, heads)
    left = tl.program_id(1) * OWN
    if left >= length:
        return
    columns = left + tl.arange(0, OWN)
    keys = _load(k, start, columns, length, heads, head, DQ, PQ)
    values = _load(v, start, columns, length, heads, head, DV, PV)
    of_keys, of_values = tl.zeros((OWN, PQ), tl.float32), tl.zeros((OWN, PV), tl.float32)

    # Two runs of query blocks: the contextual tokens, and those from here on that reach back so far.
    last = left + OWN - 1 + window
    last = tl.where(left >= end, left + OWN, tl.where((left < first) | (last > end), length, last))
    low, high = left // OTHER, tl.cdiv(tl.minimum(last, length), OTHER)
    leading = tl.where(left < end, tl.minimum(tl.cdiv(contextual, OTHER), low), 0)
    for step in range(leading + high - low):
        rows = (step + tl.where(step < leading, 0, low - leading)) * OTHER + tl.arange(0, OTHER)
        queries = _load(q, start, rows, length, heads, head, DQ, PQ)
        of_rows = _load(of_out, start, rows, length, heads, head, DV, PV)
        seen = _seen(rows, columns, length, end, contextual, window, first)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if BIAS:
            places, buckets = _bias_places(times, asked, start, rows, columns, length, end, longest)
            scores += tl.load(by_place + places, seen, 0.0) + tl.load(by_time + buckets, seen, 0.0)
        gate = tl.sigmoid(scores)
        weights = tl.where(seen, scores * gate, 0.0).to(values.dtype)
        of_values = tl.dot(tl.trans(weights), of_rows, of_values, input_precision="ieee")
        of_weights = tl.dot(of_rows, tl.trans(values), input_precision="ieee")
        of_scores = tl.where(seen, of_weights * gate * (1 + scores * (1 - gate)), 0.0).to(keys.dtype)
        of_keys = tl.dot(tl.trans(of_scores), queries, of_keys, input_precision="ieee")

    pointers, real = _cells(of_k, start, columns, length, heads, head, DQ, PQ)
    tl.store(pointers, of_keys * (scale / longest), real)
    pointers, real = _cells(of_v, start, columns, length, heads, head, DV, PV)
    tl.store(pointers, of_values / longest, real)


def shapes(query_width: int, value_width: int, item_bytes: int, backward: bool) -> dict[str, int]:
    """Blocks that fit a multiprocessor's shared memory. They have not been tuned on a GPU."""
    padded = [max(16, triton.next_power_of_2(width)) for width in (query_width, value_width)]
    size = max(padded) * item_bytes
    own, other = (128, 64) if size <= 256 and not backward else (64, 64) if size <= 256 else (32, 32)
    widths = {"DQ": query_width, "PQ": padded[0], "DV": value_width, "PV": padded[1]}
    return widths | {"OWN": own, "OTHER": other, "num_warps": 8 if size > 128 else 4, "num_stages": 2}


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        by_place: Tensor | None,
        by_time: Tensor | None,
        rest: tuple[Any, ...],
        lengths: Tensor,
    ) -> Tensor:
        context.save_for_backward(q, k, v, by_place, by_time)
        context.rest, context.lengths, out = rest, lengths, torch.empty_like(v)
        _launch(by_queries, q, k, v, (None, out, None, None), (by_place, by_time, *rest), lengths, BACKWARD=False)
        return out

    @staticmethod
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *weights = context.saved_tensors
        of_q, of_k, of_v = map(torch.empty_like, (q, k, v))
        of_bias = [None if own is None else torch.zeros_like(own) for own in weights]
        of_out, rest = of_out.to(v.dtype).contiguous(), (*weights, *context.rest)
        _launch(by_queries, q, k, v, (of_out, of_q, *of_bias), rest, context.lengths, BACKWARD=True)
        _launch(by_keys, q, k, v, (of_out, of_k, of_v), rest, context.lengths)
        return of_q, of_k, of_v, *of_bias, None, None


def _launch(
    kernel: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    own: tuple[Any, ...],
    rest: tuple[Any, ...],
    lengths: Tensor,
    **flags: bool,
) -> None:
    options = shapes(q.shape[2], v.shape[2], v.element_size(), backward=own[0] is not None)
    grid = len(lengths) * q.shape[1], triton.cdiv(int(lengths.max()), options["OWN"])
    with torch.cuda.device_of(q):
        kernel[grid](q, k, v, *own, *rest, BIAS=rest[0] is not None, **flags, **options)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, longest: int, bias: Bias | None) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, width], and so is the result. Sums are in float32."""
    if max(q.shape[2], v.shape[2]) > WIDEST_HEAD:
        raise ValueError(f"A head may be up to {WIDEST_HEAD} wide.")
    weights = (bias.by_place.float(), bias.by_time.float()) if bias else (None, None)
    times = (bias.times.contiguous(), bias.asked.contiguous()) if bias else (None, None)
    bounds = (own.to(q.device, non_blocking=True) for own in (mask.offsets, mask.candidates))
    # No window is one that is longer than any sequence.
    numbers = q.shape[1], mask.contextual, mask.window or 2**30, mask.always_seen, longest, float(scale)
    tokens = (own.to(v.dtype).contiguous() for own in (q, k, v))
    return _Fused.apply(*tokens, *weights, (*times, *bounds, *numbers), mask.lengths)
