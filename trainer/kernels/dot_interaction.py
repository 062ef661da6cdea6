"""DLRM's interaction: a row's vectors, and after them the dot product of each pair.

The plain form passes over the batch five times, with a matrix product for each row that is too small for a library
to do well. The kernels take one row at a time through all of it, in the nearest cache.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from features.runtime.compiled import compiled
from trainer.kernels.dispatch import can_use_kernel, kernel
from trainer.kernels.simd import LANES, load, multiply_add, store, zeros

U = np.uint64
TILE = 64
WIDEST = 64
"""For longer vectors a batched matrix product is as quick."""


def dot_interaction(first: Tensor, others: Tensor, pairs: Tensor) -> Tensor:
    """From vectors [batch, 0 or 1, dim] and [batch, fields, dim] to [batch, vectors * dim + pairs].

    `pairs` has the places above the diagonal of a flattened square, row by row.
    """
    if can_use_kernel(others) and others.shape[2] <= WIDEST and others.shape[2] % LANES == 0:
        return _Fused.apply(first.contiguous(), others.contiguous())
    return plain_dot_interaction(first, others, pairs)


def plain_dot_interaction(first: Tensor, others: Tensor, pairs: Tensor) -> Tensor:
    vectors = torch.cat([first, others], 1)
    dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, pairs)
    return torch.cat([vectors.flatten(1), dots], 1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, first: Tensor, others: Tensor) -> Tensor:
        rows, count, dim = len(first), first.shape[1] + others.shape[1], others.shape[2]
        result = others.new_empty(rows, count * dim + count * (count - 1) // 2)
        _forward(first.flatten(1), others.flatten(1), dim, result)
        context.save_for_backward(result)
        context.shapes = first.shape, others.shape
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        first, others = map(gradient.new_empty, context.shapes)
        _backward(*context.saved_tensors, gradient.contiguous(), others.shape[2], first.flatten(1), others.flatten(1))
        return first, others


@kernel
def _forward(first: np.ndarray, others: np.ndarray, dim: int, result: np.ndarray) -> None:
    lead, width = first.shape[1], first.shape[1] + others.shape[1]
    count = width // dim
    side = -(-count // LANES) * LANES
    for tile in prange(-(-len(result) // TILE)):
        x, turned = np.zeros((side, dim), np.float32), np.zeros((dim, side), np.float32)
        dots = np.empty((side, side), np.float32)
        for row in range(tile * TILE, min((tile + 1) * TILE, len(result))):
            for at in range(0, width, LANES):
                values = load(first, row, at, LANES) if at < lead else load(others, row, at - lead, LANES)
                store(result, row, at, values)
                store(x, 0, at, values)
            for k in range(U(dim)):
                for one in range(U(count)):
                    turned[k, one] = x[one, k]
            for i in range(0, count - 1, 4):
                for j in range(i // LANES * LANES, count, LANES):
                    _block(x, turned, dim, i, j, dots)
            pair = U(width)
            for one in range(U(count)):
                for other in range(one + U(1), U(count)):
                    result[U(row), pair] = dots[one, other]
                    pair += U(1)


@kernel
def _backward(result: np.ndarray, gradient: np.ndarray, dim: int, first: np.ndarray, others: np.ndarray) -> None:
    lead, width = first.shape[1], first.shape[1] + others.shape[1]
    count = width // dim
    side = -(-count // LANES) * LANES
    for tile in prange(-(-len(result) // TILE)):
        x, sums = np.empty((side, dim), np.float32), np.empty((side, dim), np.float32)
        of_dots = np.zeros((side, side), np.float32)
        for row in range(tile * TILE, min((tile + 1) * TILE, len(result))):
            for at in range(0, width, LANES):
                store(x, 0, at, load(result, row, at, LANES))
            pair = U(width)
            for one in range(U(count)):
                for other in range(one + U(1), U(count)):
                    of_dots[one, other] = of_dots[other, one] = gradient[U(row), pair]
                    pair += U(1)
            for i in range(0, count, 4):
                for k in range(0, dim, LANES):
                    _block(of_dots, x, count, i, k, sums)
            for at in range(0, width, LANES):
                values = multiply_add(load(gradient, row, at, LANES), 1, load(sums, 0, at, LANES))
                if at < lead:
                    store(first, row, at, values)
                else:
                    store(others, row, at - lead, values)


@partial(compiled, inline="always")
def _block(left: np.ndarray, right: np.ndarray, depth: int, row: int, column: int, product: np.ndarray) -> None:
    """Four rows and `LANES` columns of a matrix product, which stay in registers."""
    a = b = c = d = zeros(LANES)
    for k in range(U(depth)):
        values = load(right, k, column, LANES)
        a, b = multiply_add(a, left[U(row), k], values), multiply_add(b, left[U(row + 1), k], values)
        c, d = multiply_add(c, left[U(row + 2), k], values), multiply_add(d, left[U(row + 3), k], values)
    store(product, row, column, a)
    store(product, row + 1, column, b)
    store(product, row + 2, column, c)
    store(product, row + 3, column, d)
