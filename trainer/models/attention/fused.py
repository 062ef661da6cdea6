"""The attention as Triton kernels, for GPUs. This needs torch and Triton alone.

A program takes a block of one sequence and head, and loops over the blocks that the mask leaves it: first those that
it sees whole, with no masking, and then those that the mask cuts. The backward pass has one kernel by queries and one
by keys, so only the bias's gradient needs atomic sums.

With h = s / 2 and t = tanh(h), SiLU(s) = h + h t. That takes one special-function instruction, and a sigmoid two.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.batch.uploads import upload
from trainer.models.attention.masks import BUCKET_EDGES, BUCKET_WIDTH, TIME_BUCKETS, AttentionMask, RelativeBias

if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor

WIDTH, BUCKETS = tl.constexpr(BUCKET_WIDTH), tl.constexpr(TIME_BUCKETS)
BIAS_COPIES = 256
"""The bias's gradient is summed into this many copies, since atomic sums to one address take turns."""
COPIES = tl.constexpr(BIAS_COPIES)
WIDEST_HEAD = 256
NO_WINDOW = 2**30
RUNTIME_NUMBERS = ["heads", "contextual", "window", "first", "longest"]
"""Triton would otherwise compile again whenever one of them is 1 or a multiple of 16."""


@triton.jit
def _program(schedule: Value, heads: Value) -> Value:
    """Its sequence's first token, length and end of history, its block's number in the sequence, and its head."""
    row = schedule + tl.program_id(0) // heads * 4
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.program_id(0) % heads


@triton.jit
def _load(base: Value, stride: Value, tokens: Value, length: Value, D: tl.constexpr, MASKED: tl.constexpr) -> Value:
    """Those tokens' vectors [tokens, D]. If `MASKED`, those past `length` are zeros."""
    pointers = base + tokens[:, None] * stride + tl.arange(0, D)[None, :]
    return tl.load(pointers, tokens[:, None] < length, 0.0) if MASKED else tl.load(pointers)


@triton.jit
def _store(base: Value, stride: Value, tokens: Value, length: Value, vectors: Value, D: tl.constexpr) -> None:
    tl.store(base + tokens[:, None] * stride + tl.arange(0, D)[None, :], vectors, tokens[:, None] < length)


@triton.jit
def _seen(
    rows: Value, columns: Value, length: Value, end: Value, contextual: Value, window: Value, first: Value
) -> Value:
    """Whether each query of `rows` sees each key of `columns`. The two broadcast against each other."""
    place = tl.minimum(rows, end)
    behind = (columns <= place) & ((columns > place - window) | (columns < first))
    return (rows < length) & ((rows == columns) | ((columns < end) & (behind | (place < contextual))))


@triton.jit
def _bias_indices(
    times: Value, asked: Value, edges: Value, rows: Value, columns: Value, length: Value, end: Value, longest: Value
) -> Value:
    """Each pair's index in `by_place` and in `by_time`. Those of padding are in range too."""
    rows, columns = tl.minimum(rows, length - 1), tl.minimum(columns, length - 1)
    gaps = tl.maximum(tl.abs(tl.load(asked + rows) - tl.load(times + columns)), 1)
    # A float32 logarithm could cross a bucket's edge. So it guesses low, and the exact edge decides.
    guess = tl.minimum((tl.log(gaps.to(tl.float32)) * (1 / WIDTH) - 0.01).to(tl.int32), BUCKETS - 1)
    buckets = guess + (gaps >= tl.load(edges + guess + 1)).to(tl.int32)
    return tl.minimum(columns, end) - tl.minimum(rows, end) + longest - 1, buckets


@triton.jit
def _tanh(x: Value, APPROXIMATE: tl.constexpr) -> Value:
    """The hardware's approximation is good to 11 bits, which suits 16-bit inputs."""
    if APPROXIMATE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _halves_gradient(of_weights: Value, weights: Value, tanh: Value) -> Value:
    """From the gradient of `weights` = h + h tanh(h) to that of h."""
    return of_weights + of_weights * (weights - weights * tanh + tanh)


@triton.jit(do_not_specialize=RUNTIME_NUMBERS)
def by_queries(
    of_out: Value,
    result: Value,
    of_place: Value,
    of_time: Value,
    q: Value,
    k: Value,
    v: Value,
    q_stride: Value,
    k_stride: Value,
    v_stride: Value,
    by_place: Value,
    by_time: Value,
    times: Value,
    asked: Value,
    edges: Value,
    heads: Value,
    contextual: Value,
    window: Value,
    first: Value,
    longest: Value,
    scale: Value,
    schedule: Value,
    DQ: tl.constexpr,
    DV: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    BIAS: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PRECISION: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """The result is the output; or `BACKWARD` the gradient of Q, with those of the bias."""
    start, length, end, number, head = _program(schedule, heads)
    top = (tl.cdiv(length, BLOCK) - 1 - number) * BLOCK  # the longest work first
    rows = top + tl.arange(0, BLOCK)
    k += start * k_stride + head * DQ
    v += start * v_stride + head * DV
    queries = _load(q + start * q_stride + head * DQ, q_stride, rows, length, DQ, True)
    if BACKWARD:
        of_rows = _load(of_out + (start * heads + head) * DV, heads * DV, rows, length, DV, True)
        total = tl.zeros((BLOCK, DQ), tl.float32)
    else:
        total = tl.zeros((BLOCK, DV), tl.float32)

    # Three runs of key blocks: those that all see, the history within reach, and the candidates' own.
    low = tl.where(top < contextual, 0, tl.maximum(tl.minimum(top, end) - window + 1, 0)) // STEP
    high = tl.cdiv(tl.where(top < contextual, end, tl.minimum(top + BLOCK, end)), STEP)
    leading, diagonal = tl.minimum(tl.cdiv(first, STEP), low), tl.maximum(top // STEP, high)
    within = leading + high - low
    steps = within + tl.maximum(tl.cdiv(tl.minimum(top + BLOCK, length), STEP) - diagonal, 0)
    # Of the second run, every row sees all of these.
    clear_low = tl.cdiv(tl.maximum(tl.minimum(top + BLOCK - 1, end) - window + 1, 0), STEP)
    clear = tl.maximum(tl.minimum(top + 1, end) // STEP - clear_low, 0)

    for masked in tl.static_range(2):
        for step in range(steps - clear if masked else clear):
            if masked:
                block = step + tl.where(step < leading + clear_low - low, 0, clear)
                block += tl.where(block < leading, 0, tl.where(block < within, low - leading, diagonal - within))
            else:
                block = clear_low + step
            columns = block * STEP + tl.arange(0, STEP)
            keys = _load(k, k_stride, columns, length, DQ, masked)
            values = _load(v, v_stride, columns, length, DV, masked)
            halves = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * (scale / 2)
            if BIAS:
                places, buckets = _bias_indices(
                    times + start, asked + start, edges, rows[:, None], columns[None, :], length, end, longest
                )
                halves += (tl.load(by_place + places) + tl.load(by_time + buckets)) / 2
            tanh = _tanh(halves, APPROXIMATE)
            weights = halves + halves * tanh
            if BACKWARD:
                weights = _halves_gradient(tl.dot(of_rows, tl.trans(values), input_precision=PRECISION), weights, tanh)
            if masked:
                seen = _seen(rows[:, None], columns[None, :], length, end, contextual, window, first)
                weights = tl.where(seen, weights, 0.0)
            if BACKWARD and BIAS:
                copy = ((start + rows) % COPIES).to(tl.int32)[:, None]
                tl.atomic_add(of_place + copy * (2 * longest - 1) + places, weights, weights != 0, sem="relaxed")
                tl.atomic_add(of_time + copy * BUCKETS + buckets, weights, weights != 0, sem="relaxed")
            total = tl.dot(weights.to(keys.dtype), keys if BACKWARD else values, total, input_precision=PRECISION)

    if BACKWARD:
        _store(result + (start * heads + head) * DQ, heads * DQ, rows, length, total * (scale / 2 / longest), DQ)
    else:
        _store(result + (start * heads + head) * DV, heads * DV, rows, length, total * (1.0 / longest), DV)


@triton.jit(do_not_specialize=RUNTIME_NUMBERS)
def by_keys(
    of_out: Value,
    of_k: Value,
    of_v: Value,
    q: Value,
    k: Value,
    v: Value,
    q_stride: Value,
    k_stride: Value,
    v_stride: Value,
    by_place: Value,
    by_time: Value,
    times: Value,
    asked: Value,
    edges: Value,
    heads: Value,
    contextual: Value,
    window: Value,
    first: Value,
    longest: Value,
    scale: Value,
    schedule: Value,
    DQ: tl.constexpr,
    DV: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    BIAS: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gradients of K and V. Scores are [keys, queries], so that they enter the next product from registers."""
    start, length, end, number, head = _program(schedule, heads)
    left = number * BLOCK
    columns = left + tl.arange(0, BLOCK)
    q += start * q_stride + head * DQ
    of_out += (start * heads + head) * DV
    keys = _load(k + start * k_stride + head * DQ, k_stride, columns, length, DQ, True)
    values = _load(v + start * v_stride + head * DV, v_stride, columns, length, DV, True)
    of_keys, of_values = tl.zeros((BLOCK, DQ), tl.float32), tl.zeros((BLOCK, DV), tl.float32)

    # Two runs of query blocks: the contextual tokens, and those from here on that reach back so far.
    last = left + BLOCK - 1 + window
    last = tl.where(left >= end, left + BLOCK, tl.where((left < first) | (last > end), length, last))
    low, high = left // STEP, tl.cdiv(tl.minimum(last, length), STEP)
    leading = tl.where(left < end, tl.minimum(tl.cdiv(contextual, STEP), low), 0)
    # Of the second run, these see every key.
    clear_low = tl.cdiv(left + BLOCK - 1, STEP)
    reach = tl.where((left + BLOCK <= first) | (left + window > end), length, left + window)
    clear = tl.where(left + BLOCK <= end, tl.maximum(reach // STEP - clear_low, 0), 0)

    for masked in tl.static_range(2):
        for step in range(leading + high - low - clear if masked else clear):
            if masked:
                block = step + tl.where(step < leading, 0, low - leading)
                block += tl.where(block < clear_low, 0, clear)
            else:
                block = clear_low + step
            rows = block * STEP + tl.arange(0, STEP)
            queries = _load(q, q_stride, rows, length, DQ, masked)
            of_rows = _load(of_out, heads * DV, rows, length, DV, masked)
            halves = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * (scale / 2)
            of_weights = tl.dot(values, tl.trans(of_rows), input_precision=PRECISION)
            if BIAS:
                places, buckets = _bias_indices(
                    times + start, asked + start, edges, rows[None, :], columns[:, None], length, end, longest
                )
                halves += (tl.load(by_place + places) + tl.load(by_time + buckets)) / 2
            tanh = _tanh(halves, APPROXIMATE)
            weights = halves + halves * tanh
            of_halves = _halves_gradient(of_weights, weights, tanh)
            if masked:
                seen = _seen(rows[None, :], columns[:, None], length, end, contextual, window, first)
                weights, of_halves = tl.where(seen, weights, 0.0), tl.where(seen, of_halves, 0.0)
            of_values = tl.dot(weights.to(keys.dtype), of_rows, of_values, input_precision=PRECISION)
            of_keys = tl.dot(of_halves.to(keys.dtype), queries, of_keys, input_precision=PRECISION)

    _store(of_k + (start * heads + head) * DQ, heads * DQ, columns, length, of_keys * (scale / 2 / longest), DQ)
    _store(of_v + (start * heads + head) * DV, heads * DV, columns, length, of_values * (1.0 / longest), DV)


class Tiling(NamedTuple):
    block: int
    """How many tokens a program owns."""
    step: int
    """How many others it takes at a time."""
    warps: int
    stages: int


def tilings(name: str, width: int, item_bytes: int, biased: bool) -> Iterator[Tiling]:
    """For the kernel `forward`, `queries` or `keys`: the one to prefer, then some for less shared memory."""
    if item_bytes == 2 and width <= 128 and not biased:
        yield Tiling(128, 64, 8, 3)
    if width * item_bytes <= 256:
        yield Tiling(64, 32, 4, 1 if biased else 2)
    if width * item_bytes <= 512:
        yield Tiling(32, 32, 4, 1)
    yield Tiling(16, 16, 4, 1)


_too_large = set[tuple[Any, ...]]()
"""The tilings that a device has turned down."""


@lru_cache(16)
def _schedule(mask: AttentionMask, block: int, device: torch.device) -> Tensor:
    """[blocks, 4], as `_program` reads it. A sequence's blocks run together and share its keys in the L2 cache."""
    order = mask.lengths.argsort(descending=True, stable=True)
    counts = (mask.lengths[order] + block - 1) // block
    ranks = torch.repeat_interleave(counts)
    numbers = torch.arange(len(ranks)) - (counts.cumsum(0) - counts)[ranks]
    sequences = torch.stack([mask.offsets[:-1], mask.lengths, mask.lengths - mask.candidates], 1)[order[ranks]]
    return upload(torch.cat([sequences, numbers[:, None]], 1).int(), device)


@cache
def _bucket_edges(device: torch.device) -> Tensor:
    return upload(torch.tensor(BUCKET_EDGES), device)


class _Problem(NamedTuple):
    """The attention's arguments that have no gradient."""

    mask: AttentionMask
    scale: float
    longest: int
    times: Tensor | None
    asked: Tensor | None


def _launch(name: str, outputs: tuple[Tensor | None, ...], inputs: tuple[Any, ...], problem: _Problem) -> None:
    """With the first tiling that fits the device's shared memory, which only the compiler can tell."""
    (q, k, v, by_place, by_time), mask = inputs, problem.mask
    biased, half = by_place is not None, v.element_size() == 2
    kernel, flags = (by_keys, {}) if name == "keys" else (by_queries, {"BACKWARD": name == "queries"})
    arguments = (
        *(*outputs, q, k, v, q.stride(0), k.stride(0), v.stride(0)),
        *(by_place, by_time, problem.times, problem.asked, _bucket_edges(q.device) if biased else None),
        *(q.shape[1], mask.contextual, mask.window or NO_WINDOW, mask.always_seen, problem.longest, problem.scale),
    )
    options = {"DQ": q.shape[2], "DV": v.shape[2], "BIAS": biased, "APPROXIMATE": half, **flags}
    # Three TF32 products keep float32's accuracy, on the tensor cores.
    options["PRECISION"] = None if half else "tf32x3"
    for tiling in tilings(name, max(q.shape[2], v.shape[2]), v.element_size(), biased):
        if (variant := (name, tiling, q.device, *options.values())) in _too_large:
            continue
        schedule = _schedule(mask, tiling.block, q.device)
        sizes = {"BLOCK": tiling.block, "STEP": tiling.step, "num_warps": tiling.warps, "num_stages": tiling.stages}
        try:
            with torch.cuda.device_of(q):
                kernel[(len(schedule) * q.shape[1],)](*arguments, schedule, **options, **sizes)
            return
        except triton.OutOfResources:
            _too_large.add(variant)
    raise ValueError(f"{q.device} has too little shared memory for heads of {q.shape[2]}. Lower model.head_dim.")


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, problem: _Problem, *inputs: Any) -> Tensor:
        """`inputs` are Q, K, V, and the bias's weights by place and by time."""
        context.save_for_backward(*inputs)
        context.problem, out = problem, inputs[2].new_empty(inputs[2].shape)
        _launch("forward", (None, out, None, None), inputs, problem)
        return out

    @staticmethod
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *weights = inputs = context.saved_tensors
        of_q, of_k, of_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        copies = [None if weight is None else weight.new_zeros(BIAS_COPIES, len(weight)) for weight in weights]
        of_out, problem = of_out.to(v.dtype).contiguous(), context.problem
        _launch("queries", (of_out, of_q, *copies), inputs, problem)
        _launch("keys", (of_out, of_k, of_v), inputs, problem)
        of_bias = (None if sums is None else sums.sum(0) / (2 * problem.longest) for sums in copies)
        return None, of_q, of_k, of_v, *of_bias


def _laid_out(tokens: Tensor) -> Tensor:
    """With a token's heads side by side, each padded to a power of two. A slice of a projection needs no copy."""
    width = tokens.shape[2]
    if padding := max(16, triton.next_power_of_2(width)) - width:
        tokens = torch.nn.functional.pad(tokens, (0, padding))
    return tokens if tokens.stride()[1:] == (tokens.shape[2], 1) else tokens.contiguous()


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, longest: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, width], and so is the result. Sums are in float32."""
    if max(q.shape[2], v.shape[2]) > WIDEST_HEAD:
        raise ValueError(f"A head may be up to {WIDEST_HEAD} wide.")
    weights = (bias.by_place.float(), bias.by_time.float()) if bias else (None, None)
    times = (bias.times.contiguous(), bias.asked.contiguous()) if bias else (None, None)
    tokens = (_laid_out(tensor.to(v.dtype)) for tensor in (q, k, v))
    out = _Fused.apply(_Problem(mask, float(scale), longest, *times), *tokens, *weights)
    return out if out.shape == v.shape else out[..., : v.shape[2]]
