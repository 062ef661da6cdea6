"""DLRM's interaction: a row's vectors, followed by the dot product of each pair of them.

The plain form passes over the batch five times, with a matrix product for each row that is too small for a library
to do well. The kernels do all the work for one row at a time, within the L1 cache.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import uint64
from torch import Tensor

from features.runtime.compiled import compiled
from trainer.kernels.dispatch import can_use_kernel, kernel
from trainer.kernels.simd import LANES, load, multiply_add, store, zeros

TILE_ROWS = 64
MAX_KERNEL_DIM = 64
"""For longer vectors a batched matrix product is as quick."""


def dot_interaction(dense: Tensor, sparse: Tensor, pair_indices: Tensor) -> Tensor:
    """Dense [batch, 0 or 1, dim], sparse [batch, fields, dim] -> [batch, vectors * dim + pairs].

    `dense` is the bottom MLP's output, if the model has one, and `sparse` the embeddings. `pair_indices` [pairs] index
    the entries above the diagonal of a flattened [vectors, vectors] matrix, row by row.
    """
    dim = sparse.shape[2]
    if can_use_kernel(sparse) and dim <= MAX_KERNEL_DIM and dim % LANES == 0:
        return _FusedDotInteraction.apply(dense.contiguous(), sparse.contiguous())
    return plain_dot_interaction(dense, sparse, pair_indices)


def plain_dot_interaction(dense: Tensor, sparse: Tensor, pair_indices: Tensor) -> Tensor:
    """`dot_interaction` in plain PyTorch."""
    vectors = torch.cat([dense, sparse], 1)
    dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, pair_indices)
    return torch.cat([vectors.flatten(1), dots], 1)


class _FusedDotInteraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor) -> Tensor:
        """[batch, 0 or 1, dim], [batch, fields, dim] -> [batch, vectors * dim + pairs]"""
        row_count, field_count, dim = sparse.shape
        vector_count = dense.shape[1] + field_count
        output = sparse.new_empty(row_count, vector_count * dim + vector_count * (vector_count - 1) // 2)
        _forward(dense.flatten(1), sparse.flatten(1), dim, output)
        ctx.save_for_backward(output)  # it begins with a copy of the inputs
        ctx.shapes = dense.shape, sparse.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        (output,) = ctx.saved_tensors
        grad_dense, grad_sparse = map(grad_output.new_empty, ctx.shapes)
        _backward(output, grad_output.contiguous(), grad_sparse.shape[2], grad_dense.flatten(1), grad_sparse.flatten(1))
        return grad_dense, grad_sparse


@kernel
def _forward(dense: np.ndarray, sparse: np.ndarray, dim: int, output: np.ndarray) -> None:
    """Fills `output`. With a row's vectors as the matrix X, its dot products are the upper triangle of X Xᵀ."""
    dense_width = dense.shape[1]
    width = dense_width + sparse.shape[1]
    vector_count = width // dim
    padded_count = -(-vector_count // LANES) * LANES
    for tile in prange(-(-len(output) // TILE_ROWS)):
        x = np.zeros((padded_count, dim), np.float32)
        x_transposed = np.zeros((dim, padded_count), np.float32)
        dots = np.empty((padded_count, padded_count), np.float32)
        for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(output))):
            for k in range(0, width, LANES):
                values = load(dense, row, k, LANES) if k < dense_width else load(sparse, row, k - dense_width, LANES)
                store(output, row, k, values)
                store(x, 0, k, values)
            for column in range(uint64(dim)):
                for i in range(uint64(vector_count)):
                    x_transposed[column, i] = x[i, column]
            for top in range(0, vector_count - 1, 4):
                for left in range(top // LANES * LANES, vector_count, LANES):
                    _multiply_block(x, x_transposed, dim, top, left, dots)
            pair = uint64(width)
            for i in range(uint64(vector_count)):
                for j in range(i + uint64(1), uint64(vector_count)):
                    output[uint64(row), pair] = dots[i, j]
                    pair += uint64(1)


@kernel
def _backward(
    output: np.ndarray, grad_output: np.ndarray, dim: int, grad_dense: np.ndarray, grad_sparse: np.ndarray
) -> None:
    """Fills `grad_dense` and `grad_sparse`. If the symmetric G holds the dot products' gradients, X's is G X."""
    dense_width = grad_dense.shape[1]
    width = dense_width + grad_sparse.shape[1]
    vector_count = width // dim
    padded_count = -(-vector_count // LANES) * LANES
    for tile in prange(-(-len(output) // TILE_ROWS)):
        x = np.empty((padded_count, dim), np.float32)
        grad_x = np.empty((padded_count, dim), np.float32)
        grad_dots = np.zeros((padded_count, padded_count), np.float32)
        for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(output))):
            for k in range(0, width, LANES):
                store(x, 0, k, load(output, row, k, LANES))
            pair = uint64(width)
            for i in range(uint64(vector_count)):
                for j in range(i + uint64(1), uint64(vector_count)):
                    grad_dots[i, j] = grad_dots[j, i] = grad_output[uint64(row), pair]
                    pair += uint64(1)
            for top in range(0, vector_count, 4):
                for left in range(0, dim, LANES):
                    _multiply_block(grad_dots, x, vector_count, top, left, grad_x)
            for k in range(0, width, LANES):
                values = multiply_add(load(grad_output, row, k, LANES), 1, load(grad_x, 0, k, LANES))
                if k < dense_width:
                    store(grad_dense, row, k, values)
                else:
                    store(grad_sparse, row, k - dense_width, values)


@partial(compiled, inline="always")
def _multiply_block(a: np.ndarray, b: np.ndarray, depth: int, top: int, left: int, product: np.ndarray) -> None:
    """Writes four rows and `LANES` columns of `a[:, :depth] @ b[:depth]` to `product`. The sums stay in registers."""
    sum0 = sum1 = sum2 = sum3 = zeros(LANES)
    for k in range(uint64(depth)):
        values = load(b, k, left, LANES)
        sum0 = multiply_add(sum0, a[uint64(top), k], values)
        sum1 = multiply_add(sum1, a[uint64(top + 1), k], values)
        sum2 = multiply_add(sum2, a[uint64(top + 2), k], values)
        sum3 = multiply_add(sum3, a[uint64(top + 3), k], values)
    store(product, top, left, sum0)
    store(product, top + 1, left, sum1)
    store(product, top + 2, left, sum2)
    store(product, top + 3, left, sum3)
