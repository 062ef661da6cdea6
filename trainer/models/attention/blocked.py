"""HSTU's attention on a CPU, one tile of the score matrix at a time. Padding and fully masked tiles are skipped.

Without a softmax, the tiles' results simply add up. The backward pass computes each tile again, so only Q, K and V are
saved. SiLU(0) is 0, so a score is masked by setting it to 0. A tile's rows are queries, and its columns keys.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import uint64
from torch import Tensor
from torch.nn.functional import silu

from features.runtime.compiled import compiled
from trainer.models.attention.masks import BUCKET_EDGES, AttentionMask, RelativeBias

TILE_ROWS = 128
TILE_COLUMNS = 512
MAX_SHARED_ROWS = 96
"""Short sequences share a tile of up to this many rows, since more calls would cost more than its empty corners."""
_BUCKET_EDGES = np.array(BUCKET_EDGES, np.int64)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, max_length: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, head_dim], and so is the result. It computes in at least float32."""
    dtype = torch.promote_types(v.dtype, torch.float32)
    heads_first = (tensor.to(dtype).transpose(0, 1).contiguous() for tensor in (q * scale, k, v))
    bias_weights = (bias.position_bias.to(dtype), bias.time_bias.to(dtype)) if bias else (None, None)
    with torch.autocast("cpu", enabled=False):
        out = _BlockedAttention.apply(*heads_first, *bias_weights, _cached_tile_plan(mask), bias)
        return (out / max_length).transpose(0, 1).to(v.dtype)


class Tile(NamedTuple):
    """A rectangle of the [tokens, tokens] score matrix."""

    rows: slice
    columns: slice
    needs_mask: bool


class TilePlan:
    """The tiles that cover all pairs of tokens that a mask leaves visible."""

    def __init__(self, mask: AttentionMask) -> None:
        indices, history_ends = mask.indices.numpy(), mask.history_ends.numpy()
        self.positions = mask.positions.numpy()
        sequence_starts = np.arange(len(indices)) - indices
        is_context = indices < mask.context_length
        window_starts = np.where(is_context | (mask.window == 0), 0, np.maximum(self.positions - mask.window + 1, 0))
        window_stops = np.where(is_context, history_ends, np.minimum(indices + 1, history_ends))
        global_stops = np.minimum(mask.always_visible, window_starts)
        bounds = np.stack([np.zeros_like(indices), global_stops, window_starts, window_stops], 1)
        self.visible_ranges = sequence_starts[:, None] + bounds
        """[tokens, 4]: the start and stop of the global tokens that a token sees, and then of its window."""
        self.tiles = [tile for rows in _row_blocks(mask) for tile in self._tiles_for(rows)]

    def _tiles_for(self, rows: slice) -> Iterator[Tile]:
        """Yields tiles that cover the global tokens, the windows and the diagonal of `rows`, without overlap."""
        global_start, _, window_start, earliest_window_stop = self.visible_ranges[rows].min(0).tolist()
        _, global_stop, latest_window_start, window_stop = self.visible_ranges[rows].max(0).tolist()
        covered = 0
        for start, stop in sorted([(global_start, global_stop), (window_start, window_stop), (rows.start, rows.stop)]):
            for left in range(max(start, covered), stop, TILE_COLUMNS):
                right = min(left + TILE_COLUMNS, stop)
                yield Tile(rows, slice(left, right), left < latest_window_start or right > earliest_window_stop)
            covered = max(covered, stop)


_cached_tile_plan = lru_cache(4)(TilePlan)  # all layers of a stack use the same mask


def _row_blocks(mask: AttentionMask) -> Iterator[slice]:
    """The rows of the tiles. Short sequences are grouped, and a long one is split evenly."""
    block_start = 0
    for start, stop in pairwise(mask.offsets.tolist()):
        if stop - block_start > MAX_SHARED_ROWS and start > block_start:
            yield slice(block_start, start)
            block_start = start
        if stop - start > TILE_ROWS:
            if mask.context_length:  # context tokens see far more than the rows after them
                yield slice(start, start + mask.context_length)
                start += mask.context_length
            block_count = max(1, -(-(stop - start) // TILE_ROWS))
            edges = [start + (stop - start) * block // block_count for block in range(block_count + 1)]
            yield from (slice(top, bottom) for top, bottom in pairwise(edges) if top < bottom)
            block_start = stop
    token_count = int(mask.offsets[-1])
    if block_start < token_count:
        yield slice(block_start, token_count)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        position_bias: Any,
        time_bias: Any,
        plan: TilePlan,
        bias: RelativeBias | None,
    ) -> Tensor:
        """Q, K, V and the result are [heads, tokens, head_dim].

        The weights of `bias` are also passed as arguments, since autograd tracks only tensors that are passed directly.
        """
        ctx.save_for_backward(q, k, v, position_bias, time_bias)
        ctx.plan, ctx.bias = plan, bias
        out = torch.zeros_like(v)
        for (rows, columns, _), scores in _tile_scores(q, k, position_bias, time_bias, plan, bias):
            out[:, rows].baddbmm_(silu(scores, inplace=True), v[:, columns])
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, position_bias, time_bias = ctx.saved_tensors
        plan, bias = ctx.plan, ctx.bias
        grad_out = grad_out.contiguous()
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        if bias:
            grad_position = torch.zeros_like(position_bias, dtype=torch.float64)
            grad_time = torch.zeros_like(time_bias, dtype=torch.float64)
            bias_arrays = _bias_arrays(plan, bias, grad_position, grad_time)
        with torch.autocast("cpu", enabled=False):
            for (rows, columns, needs_mask), scores in _tile_scores(q, k, position_bias, time_bias, plan, bias):
                grad_rows = grad_out[:, rows]
                grad_scores = torch.ops.aten.silu_backward.default(torch.bmm(grad_rows, v[:, columns].mT), scores)
                grad_v[:, columns].baddbmm_(silu(scores, inplace=True).mT, grad_rows)
                if needs_mask:
                    _apply_mask(grad_scores.numpy(), rows.start, columns.start, plan.visible_ranges)
                if bias:
                    _apply_bias(grad_scores.numpy(), rows.start, columns.start, *bias_arrays, True)  # backward
                grad_q[:, rows].baddbmm_(grad_scores, k[:, columns])
                grad_k[:, columns].baddbmm_(grad_scores.mT, q[:, rows])
        grad_bias = (grad_position.to(q.dtype), grad_time.to(q.dtype)) if bias else (None, None)
        return grad_q, grad_k, grad_v, *grad_bias, None, None


def _bias_arrays(
    plan: TilePlan, bias: RelativeBias, position_bias: Tensor, time_bias: Tensor
) -> tuple[np.ndarray, ...]:
    """The arguments of `_apply_bias` that are the same for every tile."""
    tensors = bias.key_times.contiguous(), bias.query_times.contiguous(), position_bias.detach(), time_bias.detach()
    return plan.visible_ranges, plan.positions, _BUCKET_EDGES, *(tensor.numpy() for tensor in tensors)


def _tile_scores(
    q: Tensor, k: Tensor, position_bias: Any, time_bias: Any, plan: TilePlan, bias: RelativeBias | None
) -> Iterator[tuple[Tile, Tensor]]:
    """Yields each tile with its biased and masked scores [heads, rows, columns]."""
    bias_arrays = _bias_arrays(plan, bias, position_bias, time_bias) if bias else ()
    for tile in plan.tiles:
        rows, columns, needs_mask = tile
        scores = torch.bmm(q[:, rows], k[:, columns].mT)
        if bias:
            _apply_bias(scores.numpy(), rows.start, columns.start, *bias_arrays, False)  # not backward
        if needs_mask:
            _apply_mask(scores.numpy(), rows.start, columns.start, plan.visible_ranges)
        yield tile, scores


@compiled
def _apply_mask(tile: np.ndarray, top: int, left: int, visible_ranges: np.ndarray) -> None:
    """Zeroes the entries of a tile [heads, rows, columns] that are neither in a visible range nor on the diagonal."""
    width = tile.shape[2]
    for head in range(len(tile)):
        for row in range(tile.shape[1]):
            scores, bounds = tile[head, row], visible_ranges[top + row]
            diagonal = top + row - left
            diagonal_score = scores[diagonal] if 0 <= diagonal < width else scores[0]
            for start, stop in ((left, bounds[0]), (bounds[1], bounds[2]), (bounds[3], left + width)):
                scores[max(start - left, 0) : max(stop - left, 0)] = 0
            if 0 <= diagonal < width:
                scores[diagonal] = diagonal_score


@compiled
def _apply_bias(
    tile: np.ndarray,
    top: int,
    left: int,
    visible_ranges: np.ndarray,
    positions: np.ndarray,
    bucket_edges: np.ndarray,
    key_times: np.ndarray,
    query_times: np.ndarray,
    position_bias: np.ndarray,
    time_bias: np.ndarray,
    backward: bool,
) -> None:
    """Adds the bias to a tile of scores. With `backward`, adds a tile of gradients to the two bias arrays instead.

    Neighbouring keys are mostly in the same time bucket, so the bucket is searched for only when a gap leaves it.
    """
    for head in range(len(tile)):
        for row in range(tile.shape[1]):
            i = top + row
            scores, query_time = tile[head, row], query_times[i]
            position_offset = len(position_bias) // 2 - positions[i]
            bucket = bucket_start = bucket_stop = 0
            bucket_grad = 0.0
            stop = min(left + len(scores), max(visible_ranges[i, 3], i + 1))
            for j in range(max(left, visible_ranges[i, 0]), stop):
                gap = abs(query_time - key_times[uint64(j)])
                relative_position = uint64(positions[uint64(j)] + position_offset)
                column = uint64(j - left)
                if not bucket_start <= gap < bucket_stop:
                    if backward:
                        time_bias[bucket] += bucket_grad
                    bucket = np.searchsorted(bucket_edges, gap, "right") - 1
                    bucket_start, bucket_stop = bucket_edges[bucket], bucket_edges[bucket + 1]
                    bucket_grad = 0.0
                if backward:
                    position_bias[relative_position] += scores[column]
                    bucket_grad += scores[column]
                else:
                    scores[column] += position_bias[relative_position] + time_bias[uint64(bucket)]
            if backward:
                time_bias[bucket] += bucket_grad
