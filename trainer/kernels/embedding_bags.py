"""Summed bags and their Adagrad update, on the memory of an fbgemm module, which is the plain form.

fbgemm's CPU code sorts a batch's ids to add up the gradients of each row. These kernels add them up by hashing.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from features.runtime.compiled import compiled
from features.zch.layout import U64, scratch_slot
from trainer.kernels.dispatch import kernel
from trainer.kernels.simd import load, multiply_add, store, zeros

TILE = 128


class AdagradBags:
    """For float32 tables of one width, a multiple of 4, each with its features side by side. Ids are not checked."""

    def __init__(self, module: Any, epsilon: float) -> None:
        self.dim, self.epsilon = module.max_D, epsilon
        self.vectors, self.squares = (
            each.detach().view(-1, self.dim) for each in (module.weights_host, module.momentum1_host)
        )
        self.first_rows = module.weights_offsets // self.dim
        self.first_fields = np.flatnonzero(np.diff(module.feature_table_map, prepend=-1, append=-1))

    def pooled(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, lr: float) -> Tensor:
        """[batch, fields, dim]. Its backward pass is the update."""
        bags = ids, offsets, torch.empty(0) if weights is None else weights
        return _Pooled.apply(torch.empty(0, requires_grad=True), self, bags, lr)


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, tables: AdagradBags, bags: tuple[Tensor, Tensor, Tensor], lr: float) -> Tensor:
        context.given, fields = (tables, bags, lr), len(tables.first_rows)
        pooled = torch.empty((len(bags[1]) - 1) // fields, fields, tables.dim)
        _pool(tables.vectors, tables.first_rows, *bags, pooled)
        return pooled

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        tables, bags, lr = context.given
        state = tables.vectors, tables.squares, tables.first_rows, tables.first_fields
        _update(
            *state, *bags, gradient.contiguous(), np.float32(lr), np.float32(tables.epsilon), torch.get_num_threads()
        )
        return None, None, None, None


@kernel
def _pool(
    vectors: np.ndarray,
    first_rows: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    pooled: np.ndarray,
) -> None:
    (rows, fields, dim), flat = pooled.shape, pooled.reshape(len(pooled), -1)
    for tile in prange(-(-rows // TILE)):
        for field in range(fields):
            base = first_rows[field]
            for row in range(tile * TILE, min((tile + 1) * TILE, rows)):
                start, stop = offsets[U64(field * rows + row)], offsets[U64(field * rows + row + 1)]
                if stop - start == 1 and not len(weights):
                    source = base + ids[U64(start)]
                    for k in range(0, dim, 4):
                        store(flat, row, field * dim + k, load(vectors, source, k, 4))
                    continue
                for k in range(0, dim, 4):
                    total = zeros(4)
                    for place in range(U64(start), U64(stop)):
                        weight = weights[place] if len(weights) else np.float32(1)
                        total = multiply_add(total, weight, load(vectors, base + ids[place], k, 4))
                    store(flat, row, field * dim + k, total)


@kernel
def _update(
    vectors: np.ndarray,
    squares: np.ndarray,
    first_rows: np.ndarray,
    first_fields: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    lr: np.float32,
    epsilon: np.float32,
    threads: int,
) -> None:
    """One thread takes all of a table's ids, in order, so the result is the same for any number of threads."""
    rows, dim, flat = len(gradient), gradient.shape[2], gradient.reshape(len(gradient), -1)
    for thread in prange(threads):
        for table in range(np.int64(thread), len(first_fields) - 1, threads):
            first, stop = first_fields[table], first_fields[table + 1]
            begin = offsets[first * rows]
            distinct, numbers = unique_with_inverse(ids[begin : offsets[stop * rows]])
            sums = np.zeros((len(distinct), dim), np.float32)
            for field in range(first, stop):
                for row in range(rows):
                    for place in range(offsets[U64(field * rows + row)], offsets[U64(field * rows + row + 1)]):
                        own, weight = (
                            numbers[U64(place - begin)],
                            weights[U64(place)] if len(weights) else np.float32(1),
                        )
                        for k in range(0, dim, 4):
                            part = load(flat, row, field * dim + k, 4)
                            store(sums, own, k, multiply_add(load(sums, own, k, 4), weight, part))
            _adagrad(vectors[first_rows[first] :], squares[first_rows[first] :], distinct, sums, lr, epsilon)


@compiled
def unique_with_inverse(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, and the place of each id among them."""
    bits, count = int(np.log2(len(ids) + 1)) + 2, 0
    slots, distinct, numbers = np.full(1 << bits, -1, np.int32), np.empty_like(ids), np.empty(len(ids), np.int32)
    for place, own in enumerate(ids):
        slot = scratch_slot(own, bits)
        while slots[slot] >= 0 and distinct[U64(slots[slot])] != own:
            slot = (slot + U64(1)) & U64(len(slots) - 1)
        if slots[slot] < 0:
            slots[slot], distinct[count] = count, own
            count += 1
        numbers[place] = slots[slot]
    return distinct[:count], numbers


@partial(compiled, error_model="numpy")
def _adagrad(
    vectors: np.ndarray, squares: np.ndarray, rows: np.ndarray, sums: np.ndarray, lr: np.float32, epsilon: np.float32
) -> None:
    """The rows' state is gathered first, so that their misses of the cache overlap and the arithmetic is one loop."""
    held = np.empty_like(sums)
    for n, row in enumerate(rows):
        for k in range(0, sums.shape[1], 4):
            store(held, n, k, load(squares, row, k, 4))
    gradients, totals = sums.ravel(), held.ravel()
    for at in range(len(totals)):
        totals[at] += gradients[at] * gradients[at]
        gradients[at] /= np.sqrt(totals[at]) + epsilon
    for n, row in enumerate(rows):
        for k in range(0, sums.shape[1], 4):
            store(squares, row, k, load(held, n, k, 4))
            store(vectors, row, k, multiply_add(load(vectors, row, k, 4), -lr, load(sums, n, k, 4)))
