"""The Triton kernels of HSTU's attention. `fused` launches them, and `AttentionMask` explains the mask's terms.

A program takes one block of `BLOCK` tokens of one sequence and head. It loops over the other tokens `STEP` at a time:
first the steps that are fully visible, with no masking, and then those that the mask cuts. The backward pass has one
kernel over query blocks and one over key blocks, so only the bias's gradient needs atomic sums.

`rows` are the queries' indices within their sequence, and `columns` the keys'. `DQ` and `DV` are the head sizes of Q
and of V.

With h = score / 2 and t = tanh(h), SiLU(score) = h + h t. That takes one special-function instruction, where a sigmoid
takes two. So the kernels work with `half_scores`.
"""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from trainer.models.attention import masks

if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor

# A kernel can read only those globals that are constexpr.
BUCKET_WIDTH = tl.constexpr(masks.BUCKET_WIDTH)
TIME_BUCKETS = tl.constexpr(masks.TIME_BUCKETS)
BIAS_COPIES = tl.constexpr(256)
"""The bias's gradient is summed into this many copies, since atomic sums to one address are serialized."""
RUNTIME_ARGUMENTS = ["heads", "context_length", "window", "always_visible", "max_length"]
"""Triton would otherwise compile again whenever one of them is 1 or a multiple of 16."""


@triton.jit
def _read_schedule(schedule: Value, heads: Value) -> Value:
    """Returns this program's work: its sequence's first token, length and history end, its block, and its head."""
    row = schedule + tl.program_id(0) // heads * 4
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.program_id(0) % heads


@triton.jit
def _load(base: Value, stride: Value, tokens: Value, length: Value, D: tl.constexpr, MASKED: tl.constexpr) -> Value:
    """Loads the vectors of `tokens`, [tokens, D]. If `MASKED`, tokens past `length` give zeros."""
    pointers = base + tokens[:, None] * stride + tl.arange(0, D)[None, :]
    return tl.load(pointers, tokens[:, None] < length, 0.0) if MASKED else tl.load(pointers)


@triton.jit
def _store(base: Value, stride: Value, tokens: Value, length: Value, vectors: Value, D: tl.constexpr) -> None:
    tl.store(base + tokens[:, None] * stride + tl.arange(0, D)[None, :], vectors, tokens[:, None] < length)


@triton.jit
def _is_visible(
    rows: Value,
    columns: Value,
    length: Value,
    history_end: Value,
    context_length: Value,
    window: Value,
    always_visible: Value,
) -> Value:
    """Whether each query of `rows` sees each key of `columns`. The two broadcast against each other."""
    position = tl.minimum(rows, history_end)
    in_window = (columns <= position) & ((columns > position - window) | (columns < always_visible))
    return (rows < length) & ((rows == columns) | ((columns < history_end) & (in_window | (position < context_length))))


@triton.jit
def _bias_indices(
    key_times: Value,
    query_times: Value,
    bucket_edges: Value,
    rows: Value,
    columns: Value,
    length: Value,
    history_end: Value,
    max_length: Value,
) -> Value:
    """Returns each query-key pair's index in `position_bias` and in `time_bias`. Padding gets valid indices too."""
    rows, columns = tl.minimum(rows, length - 1), tl.minimum(columns, length - 1)
    gaps = tl.maximum(tl.abs(tl.load(query_times + rows) - tl.load(key_times + columns)), 1)
    # A float32 logarithm could cross a bucket's edge. So it guesses low, and the exact edge decides.
    guess = tl.minimum((tl.log(gaps.to(tl.float32)) * (1 / BUCKET_WIDTH) - 0.01).to(tl.int32), TIME_BUCKETS - 1)
    buckets = guess + (gaps >= tl.load(bucket_edges + guess + 1)).to(tl.int32)
    return tl.minimum(columns, history_end) - tl.minimum(rows, history_end) + max_length - 1, buckets


@triton.jit
def _tanh(x: Value, APPROXIMATE: tl.constexpr) -> Value:
    """The hardware's approximation is good to 11 bits, which suits 16-bit inputs."""
    if APPROXIMATE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _half_scores_grad(grad_weights: Value, weights: Value, tanh: Value) -> Value:
    """Returns the gradient of h, given the gradient of `weights` = h + h tanh(h)."""
    return grad_weights + grad_weights * (weights - weights * tanh + tanh)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def query_block_kernel(
    grad_out: Value,
    result: Value,
    grad_position_bias: Value,
    grad_time_bias: Value,
    q: Value,
    k: Value,
    v: Value,
    q_stride: Value,
    k_stride: Value,
    v_stride: Value,
    position_bias: Value,
    time_bias: Value,
    key_times: Value,
    query_times: Value,
    bucket_edges: Value,
    heads: Value,
    context_length: Value,
    window: Value,
    always_visible: Value,
    max_length: Value,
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
    """Writes the attention's output to `result`. With `BACKWARD`, writes Q's gradient there, and adds up the bias's."""
    start, length, history_end, block_index, head = _read_schedule(schedule, heads)
    top = (tl.cdiv(length, BLOCK) - 1 - block_index) * BLOCK  # the longest work first
    rows = top + tl.arange(0, BLOCK)
    k += start * k_stride + head * DQ
    v += start * v_stride + head * DV
    queries = _load(q + start * q_stride + head * DQ, q_stride, rows, length, DQ, True)
    if BACKWARD:
        grad_rows = _load(grad_out + (start * heads + head) * DV, heads * DV, rows, length, DV, True)
        accumulator = tl.zeros((BLOCK, DQ), tl.float32)
    else:
        accumulator = tl.zeros((BLOCK, DV), tl.float32)

    # Three runs of key steps: the always visible ones, the window `low:high`, and the candidates' diagonal.
    low = tl.where(top < context_length, 0, tl.maximum(tl.minimum(top, history_end) - window + 1, 0)) // STEP
    high = tl.cdiv(tl.where(top < context_length, history_end, tl.minimum(top + BLOCK, history_end)), STEP)
    leading_steps, diagonal = tl.minimum(tl.cdiv(always_visible, STEP), low), tl.maximum(top // STEP, high)
    steps_before_diagonal = leading_steps + high - low
    steps = steps_before_diagonal + tl.maximum(tl.cdiv(tl.minimum(top + BLOCK, length), STEP) - diagonal, 0)
    # This part of the window is fully visible to every row.
    unmasked_low = tl.cdiv(tl.maximum(tl.minimum(top + BLOCK - 1, history_end) - window + 1, 0), STEP)
    unmasked_steps = tl.maximum(tl.minimum(top + 1, history_end) // STEP - unmasked_low, 0)

    for masked in tl.static_range(2):
        for step in range(steps - unmasked_steps if masked else unmasked_steps):
            if masked:
                block = step + tl.where(step < leading_steps + unmasked_low - low, 0, unmasked_steps)
                block += tl.where(
                    block < leading_steps,
                    0,
                    tl.where(block < steps_before_diagonal, low - leading_steps, diagonal - steps_before_diagonal),
                )
            else:
                block = unmasked_low + step
            columns = block * STEP + tl.arange(0, STEP)
            keys = _load(k, k_stride, columns, length, DQ, masked)
            values = _load(v, v_stride, columns, length, DV, masked)
            half_scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * (scale / 2)
            if BIAS:
                position_indices, buckets = _bias_indices(
                    key_times + start,
                    query_times + start,
                    bucket_edges,
                    rows[:, None],
                    columns[None, :],
                    length,
                    history_end,
                    max_length,
                )
                half_scores += (tl.load(position_bias + position_indices) + tl.load(time_bias + buckets)) / 2
            tanh = _tanh(half_scores, APPROXIMATE)
            weights = half_scores + half_scores * tanh
            if BACKWARD:
                weights = _half_scores_grad(
                    tl.dot(grad_rows, tl.trans(values), input_precision=PRECISION), weights, tanh
                )
            if masked:
                visible = _is_visible(
                    rows[:, None], columns[None, :], length, history_end, context_length, window, always_visible
                )
                weights = tl.where(visible, weights, 0.0)
            if BACKWARD and BIAS:
                copy = ((start + rows) % BIAS_COPIES).to(tl.int32)[:, None]
                tl.atomic_add(
                    grad_position_bias + copy * (2 * max_length - 1) + position_indices,
                    weights,
                    weights != 0,
                    sem="relaxed",
                )
                tl.atomic_add(grad_time_bias + copy * TIME_BUCKETS + buckets, weights, weights != 0, sem="relaxed")
            accumulator = tl.dot(
                weights.to(keys.dtype), keys if BACKWARD else values, accumulator, input_precision=PRECISION
            )

    if BACKWARD:
        _store(
            result + (start * heads + head) * DQ, heads * DQ, rows, length, accumulator * (scale / 2 / max_length), DQ
        )
    else:
        _store(result + (start * heads + head) * DV, heads * DV, rows, length, accumulator * (1.0 / max_length), DV)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def key_block_kernel(
    grad_out: Value,
    grad_k: Value,
    grad_v: Value,
    q: Value,
    k: Value,
    v: Value,
    q_stride: Value,
    k_stride: Value,
    v_stride: Value,
    position_bias: Value,
    time_bias: Value,
    key_times: Value,
    query_times: Value,
    bucket_edges: Value,
    heads: Value,
    context_length: Value,
    window: Value,
    always_visible: Value,
    max_length: Value,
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
    """Writes the gradients of K and V. Scores are [keys, queries], so they enter the next product from registers."""
    start, length, history_end, block_index, head = _read_schedule(schedule, heads)
    left = block_index * BLOCK
    columns = left + tl.arange(0, BLOCK)
    q += start * q_stride + head * DQ
    grad_out += (start * heads + head) * DV
    keys = _load(k + start * k_stride + head * DQ, k_stride, columns, length, DQ, True)
    values = _load(v + start * v_stride + head * DV, v_stride, columns, length, DV, True)
    grad_keys, grad_values = tl.zeros((BLOCK, DQ), tl.float32), tl.zeros((BLOCK, DV), tl.float32)

    # Two runs of query steps: the context tokens, and `low:high`, whose windows reach back to this block.
    query_stop = left + BLOCK - 1 + window
    query_stop = tl.where(
        left >= history_end,
        left + BLOCK,
        tl.where((left < always_visible) | (query_stop > history_end), length, query_stop),
    )
    low, high = left // STEP, tl.cdiv(tl.minimum(query_stop, length), STEP)
    leading_steps = tl.where(left < history_end, tl.minimum(tl.cdiv(context_length, STEP), low), 0)
    # This part of the second run sees every key of the block.
    unmasked_low = tl.cdiv(left + BLOCK - 1, STEP)
    unmasked_stop = tl.where((left + BLOCK <= always_visible) | (left + window > history_end), length, left + window)
    unmasked_steps = tl.where(left + BLOCK <= history_end, tl.maximum(unmasked_stop // STEP - unmasked_low, 0), 0)

    for masked in tl.static_range(2):
        for step in range(leading_steps + high - low - unmasked_steps if masked else unmasked_steps):
            if masked:
                block = step + tl.where(step < leading_steps, 0, low - leading_steps)
                block += tl.where(block < unmasked_low, 0, unmasked_steps)
            else:
                block = unmasked_low + step
            rows = block * STEP + tl.arange(0, STEP)
            queries = _load(q, q_stride, rows, length, DQ, masked)
            grad_rows = _load(grad_out, heads * DV, rows, length, DV, masked)
            half_scores = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * (scale / 2)
            grad_weights = tl.dot(values, tl.trans(grad_rows), input_precision=PRECISION)
            if BIAS:
                position_indices, buckets = _bias_indices(
                    key_times + start,
                    query_times + start,
                    bucket_edges,
                    rows[None, :],
                    columns[:, None],
                    length,
                    history_end,
                    max_length,
                )
                half_scores += (tl.load(position_bias + position_indices) + tl.load(time_bias + buckets)) / 2
            tanh = _tanh(half_scores, APPROXIMATE)
            weights = half_scores + half_scores * tanh
            grad_half_scores = _half_scores_grad(grad_weights, weights, tanh)
            if masked:
                visible = _is_visible(
                    rows[None, :], columns[:, None], length, history_end, context_length, window, always_visible
                )
                weights, grad_half_scores = tl.where(visible, weights, 0.0), tl.where(visible, grad_half_scores, 0.0)
            grad_values = tl.dot(weights.to(keys.dtype), grad_rows, grad_values, input_precision=PRECISION)
            grad_keys = tl.dot(grad_half_scores.to(keys.dtype), queries, grad_keys, input_precision=PRECISION)

    _store(grad_k + (start * heads + head) * DQ, heads * DQ, columns, length, grad_keys * (scale / 2 / max_length), DQ)
    _store(grad_v + (start * heads + head) * DV, heads * DV, columns, length, grad_values * (1.0 / max_length), DV)
