"""The attention on a CPU, a tile at a time. Padding and tiles that are all masked are never computed.

Without a softmax, tiles simply add up. The backward pass computes each again, so only Q, K and V are kept. SiLU(0) is
0, so a score is masked by setting it to 0.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from features.runtime.compiled import compiled
from trainer.models.attention.masks import BUCKET_EDGES, AttentionMask, RelativeBias

ROWS, COLUMNS = 128, 512
SHARED_ROWS = 96
"""Short sequences share a tile of up to this many, since calls would cost more than its empty corners."""
EDGES = np.array(BUCKET_EDGES, np.int64)
U = np.uint64


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, longest: int, bias: RelativeBias | None
) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, width], and so is the result. It computes in float32 at the least."""
    kind = torch.promote_types(v.dtype, torch.float32)
    by_head = (own.to(kind).transpose(0, 1).contiguous() for own in (q * scale, k, v))
    weights = (bias.by_place.to(kind), bias.by_time.to(kind)) if bias else (None, None)
    with torch.autocast("cpu", enabled=False):
        return (_Blocked.apply(*by_head, *weights, tiles_of(mask), bias) / longest).transpose(0, 1).to(v.dtype)


class Tiles:
    """Each has its rows, its columns, and whether any pair of those is masked."""

    def __init__(self, mask: AttentionMask) -> None:
        number, end, place = (own.numpy() for own in (mask.numbers, mask.ends, mask.places))
        begin, contextual = np.arange(len(number)) - number, number < mask.contextual
        reach = np.where(contextual, end, np.minimum(number + 1, end))
        low = np.where(contextual | (mask.window == 0), 0, np.maximum(place - mask.window + 1, 0))
        self.places = place
        self.views = np.stack([begin, begin + np.minimum(mask.always_seen, low), begin + low, begin + reach], 1)
        """Beside itself, a token sees the two runs that these four numbers begin and end."""
        self.all = [tile for rows in _row_blocks(mask) for tile in self._tiles(rows)]

    def _tiles(self, rows: slice) -> Iterator[tuple[slice, slice, bool]]:
        least, most = self.views[rows].min(0).tolist(), self.views[rows].max(0).tolist()
        done = 0
        for start, stop in sorted([(least[0], most[1]), (least[2], most[3]), (rows.start, rows.stop)]):
            for first in range(max(start, done), stop, COLUMNS):
                last = min(first + COLUMNS, stop)
                yield rows, slice(first, last), first < most[2] or last > least[3]
            done = max(done, stop)


tiles_of = lru_cache(4)(Tiles)


def _row_blocks(mask: AttentionMask) -> Iterator[slice]:
    first = 0
    for start, stop in pairwise(mask.offsets.tolist()):
        if stop - first > SHARED_ROWS and start > first:
            yield slice(first, start)
            first = start
        if stop - start > ROWS:
            if mask.contextual:  # they see far more than the rows after them
                yield slice(start, start := start + mask.contextual)
            count = max(1, -(-(stop - start) // ROWS))
            edges = [start + (stop - start) * n // count for n in range(count + 1)]
            yield from (slice(*own) for own in pairwise(edges) if own[0] < own[1])
            first = stop
    if first < (total := int(mask.offsets[-1])):
        yield slice(first, total)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        by_place: Any,
        by_time: Any,
        tiles: Tiles,
        bias: RelativeBias | None,
    ) -> Tensor:
        context.save_for_backward(q, k, v, by_place, by_time)
        context.tiles, context.bias, out = tiles, bias, torch.zeros_like(v)
        for rows, columns, _, scores in _scores(q, k, by_place, by_time, tiles, bias):
            out[:, rows].baddbmm_(silu(scores, inplace=True), v[:, columns])
        return out

    @staticmethod
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, by_place, by_time), tiles, bias = context.saved_tensors, context.tiles, context.bias
        of_out, (of_q, of_k, of_v) = of_out.contiguous(), map(torch.zeros_like, (q, k, v))
        of_bias = [torch.zeros_like(own, dtype=torch.float64) for own in (by_place, by_time) if bias]
        arrays = _bias_arrays(tiles, bias, *of_bias) if bias else ()
        with torch.autocast("cpu", enabled=False):
            for rows, columns, masked, scores in _scores(q, k, by_place, by_time, tiles, bias):
                of_rows = of_out[:, rows]
                of_scores = torch.ops.aten.silu_backward.default(torch.bmm(of_rows, v[:, columns].mT), scores)
                of_v[:, columns].baddbmm_(silu(scores, inplace=True).mT, of_rows)
                if masked:
                    _mask(of_scores.numpy(), rows.start, columns.start, tiles.views)
                if bias:
                    _bias(of_scores.numpy(), rows.start, columns.start, *arrays, True)
                of_q[:, rows].baddbmm_(of_scores, k[:, columns])
                of_k[:, columns].baddbmm_(of_scores.mT, q[:, rows])
        return of_q, of_k, of_v, *(own.to(q.dtype) for own in of_bias), *[None] * (4 - len(of_bias))


def _bias_arrays(tiles: Tiles, bias: RelativeBias, by_place: Tensor, by_time: Tensor) -> tuple[np.ndarray, ...]:
    tensors = (bias.times.contiguous(), bias.asked.contiguous(), by_place.detach(), by_time.detach())
    return tiles.views, tiles.places, EDGES, *(own.numpy() for own in tensors)


def _scores(
    q: Tensor, k: Tensor, by_place: Any, by_time: Any, tiles: Tiles, bias: RelativeBias | None
) -> Iterator[tuple[slice, slice, bool, Tensor]]:
    arrays = _bias_arrays(tiles, bias, by_place, by_time) if bias else ()
    for rows, columns, masked in tiles.all:
        scores = torch.bmm(q[:, rows], k[:, columns].mT)
        if bias:
            _bias(scores.numpy(), rows.start, columns.start, *arrays, False)
        if masked:
            _mask(scores.numpy(), rows.start, columns.start, tiles.views)
        yield rows, columns, masked, scores


@compiled
def _mask(tile: np.ndarray, top: int, left: int, views: np.ndarray) -> None:
    width = tile.shape[2]
    for head in range(len(tile)):
        for row in range(tile.shape[1]):
            line, view, own = tile[head, row], views[top + row], top + row - left
            kept = line[own] if 0 <= own < width else line[0]
            for start, stop in ((left, view[0]), (view[1], view[2]), (view[3], left + width)):
                line[max(start - left, 0) : max(stop - left, 0)] = 0
            if 0 <= own < width:
                line[own] = kept


@compiled
def _bias(
    tile: np.ndarray,
    top: int,
    left: int,
    views: np.ndarray,
    places: np.ndarray,
    edges: np.ndarray,
    times: np.ndarray,
    asked: np.ndarray,
    by_place: np.ndarray,
    by_time: np.ndarray,
    backward: bool,
) -> None:
    """Adds the bias to a tile of scores, or a tile of gradients to the bias's. Neighbours are mostly in one bucket."""
    for head in range(len(tile)):
        for row in range(tile.shape[1]):
            i, line, bucket, total = top + row, tile[head, row], 0, 0.0
            shift, now, least, most = len(by_place) // 2 - places[i], asked[i], 0, 0
            for j in range(max(left, views[i, 0]), min(left + len(line), max(views[i, 3], i + 1))):
                gap, place, column = abs(now - times[U(j)]), U(places[U(j)] + shift), U(j - left)
                if not least <= gap < most:
                    if backward:
                        by_time[bucket] += total
                    bucket, total = np.searchsorted(edges, gap, "right") - 1, 0.0
                    least, most = edges[bucket], edges[bucket + 1]
                if backward:
                    by_place[place] += line[column]
                    total += line[column]
                else:
                    line[column] += by_place[place] + by_time[U(bucket)]
            if backward:
                by_time[bucket] += total
