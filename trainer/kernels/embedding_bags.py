"""Sum-pooled embedding bags with a fused Adagrad update. They replace an fbgemm module's kernels, and use its memory.

fbgemm's CPU code sorts a batch's ids to add up the gradients of each table row. These kernels add them up by hashing.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import uint64
from torch import Tensor

from features.runtime.compiled import compiled
from features.zch.layout import scratch_slot
from trainer.kernels.dispatch import kernel
from trainer.kernels.simd import load, multiply_add, store, zeros

TILE_ROWS = 128


class AdagradBags:
    """Looks up and updates the tables of an fbgemm module. Ids are not checked.

    The tables must be float32 and of one width, a multiple of 4. The fields of each table must be adjacent.
    """

    def __init__(self, fbgemm_module: Any, epsilon: float) -> None:
        self.dim = fbgemm_module.max_D
        self.epsilon = epsilon
        self.vectors = fbgemm_module.weights_host.detach().view(-1, self.dim)
        """[rows of all tables, dim]"""
        self.squared_grads = fbgemm_module.momentum1_host.detach().view(-1, self.dim)
        """Adagrad's running sums, of the same shape."""
        self.first_rows = fbgemm_module.weights_offsets // self.dim
        """[fields]: where each field's table begins in `vectors`."""
        self.field_offsets = np.flatnonzero(np.diff(fbgemm_module.feature_table_map, prepend=-1, append=-1))
        """[tables + 1]: where each table's fields begin."""

    def pooled(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, lr: float) -> Tensor:
        """A `KeyedJaggedTensor`'s arrays -> [batch, fields, dim]. The backward pass updates the tables at rate `lr`."""
        bags = ids, offsets, torch.empty(0) if weights is None else weights
        # Autograd calls `backward` only if some input requires a gradient.
        return _PooledLookup.apply(torch.empty(0, requires_grad=True), self, bags, lr)


def pool_vectors(vectors: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, field_count: int) -> Tensor:
    """Sums bags of `vectors` [distinct, dim], laid out as in a `KeyedJaggedTensor`, into [batch, fields, dim]."""
    return _PooledVectors.apply(vectors, (ids, offsets, torch.empty(0) if weights is None else weights), field_count)


class _PooledVectors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: tuple[Tensor, Tensor, Tensor], field_count: int) -> Tensor:
        """Vectors [distinct, dim], and bags as in `_PooledLookup` -> [batch, fields, dim]"""
        ctx.bags, ctx.shape = bags, vectors.shape
        pooled = torch.empty((len(bags[1]) - 1) // field_count, field_count, vectors.shape[1])
        _pool(vectors, np.zeros(field_count, np.int64), *bags, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor) -> tuple[Tensor | None, ...]:
        grads = torch.zeros(ctx.shape)
        _add_bag_grads(*(tensor.numpy() for tensor in (*ctx.bags, grad_pooled.contiguous(), grads)))
        return grads, None, None


def adagrad_update(
    vectors: Tensor, squared_grads: Tensor, rows: np.ndarray, grads: Tensor, lr: float, epsilon: float
) -> None:
    """Takes an Adagrad step on a float32 table with `grads` [rows, dim]. Those of a repeated row are summed first."""
    distinct, distinct_of_row = unique_with_inverse(rows)
    summed = grads.new_zeros(len(distinct), grads.shape[1]).numpy()
    one_id_bags = distinct_of_row.astype(np.int64), np.arange(len(rows) + 1), np.empty(0, np.float32)
    _add_bag_grads(*one_id_bags, grads.contiguous()[:, None].numpy(), summed)
    _adagrad_step(vectors.numpy(), squared_grads.numpy(), distinct, summed, np.float32(lr), np.float32(epsilon))


@compiled
def _add_bag_grads(
    ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, grad_pooled: np.ndarray, grads: np.ndarray
) -> None:
    """Adds each bag's gradient, from `grad_pooled` [batch, fields, dim], to the rows of `grads` that its ids name."""
    batch_size, field_count, dim = grad_pooled.shape
    flat_grads = grad_pooled.reshape(batch_size, field_count * dim)
    for tile_start in range(0, batch_size, TILE_ROWS):
        for field in range(field_count):
            for row in range(tile_start, min(tile_start + TILE_ROWS, batch_size)):
                bag = uint64(field * batch_size + row)
                for index in range(uint64(offsets[bag]), uint64(offsets[bag + uint64(1)])):
                    weight = weights[index] if len(weights) else np.float32(1)
                    for k in range(0, dim, 4):
                        grad = load(flat_grads, row, field * dim + k, 4)
                        store(grads, ids[index], k, multiply_add(load(grads, ids[index], k, 4), weight, grad))


class _PooledLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, tables: AdagradBags, bags: tuple[Tensor, Tensor, Tensor], lr: float) -> Tensor:
        """Ids [ids], offsets [fields * batch + 1], weights [ids or 0] -> [batch, fields, dim]"""
        ctx.tables, ctx.bags, ctx.lr = tables, bags, lr
        ids, offsets, weights = bags
        field_count = len(tables.first_rows)
        pooled = torch.empty((len(offsets) - 1) // field_count, field_count, tables.dim)
        _pool(tables.vectors, tables.first_rows, ids, offsets, weights, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor) -> tuple[None, ...]:
        tables = ctx.tables
        state = tables.vectors, tables.squared_grads, tables.first_rows, tables.field_offsets
        lr, epsilon = np.float32(ctx.lr), np.float32(tables.epsilon)
        _update(*state, *ctx.bags, grad_pooled.contiguous(), lr, epsilon, torch.get_num_threads())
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
    """Fills `pooled` with each bag's weighted sum. Empty `weights` stand for ones."""
    batch_size, field_count, dim = pooled.shape
    out = pooled.reshape(batch_size, -1)
    for tile in prange(-(-batch_size // TILE_ROWS)):
        for field in range(field_count):
            first_row = first_rows[field]
            for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, batch_size)):
                start, stop = offsets[uint64(field * batch_size + row)], offsets[uint64(field * batch_size + row + 1)]
                if stop - start == 1 and not len(weights):
                    table_row = first_row + ids[uint64(start)]
                    for k in range(0, dim, 4):
                        store(out, row, field * dim + k, load(vectors, table_row, k, 4))
                    continue
                for k in range(0, dim, 4):
                    total = zeros(4)
                    for index in range(uint64(start), uint64(stop)):
                        weight = weights[index] if len(weights) else np.float32(1)
                        total = multiply_add(total, weight, load(vectors, first_row + ids[index], k, 4))
                    store(out, row, field * dim + k, total)


@kernel
def _update(
    vectors: np.ndarray,
    squared_grads: np.ndarray,
    first_rows: np.ndarray,
    field_offsets: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    grad_pooled: np.ndarray,
    lr: np.float32,
    epsilon: np.float32,
    thread_count: int,
) -> None:
    """Sums the gradients of each distinct id, and takes an Adagrad step.

    One thread takes all of a table's ids, in order, so the result is the same for any number of threads.
    """
    batch_size, _, dim = grad_pooled.shape
    flat_grads = grad_pooled.reshape(batch_size, -1)
    for thread in prange(thread_count):
        for table in range(np.int64(thread), len(field_offsets) - 1, thread_count):
            first_field, stop_field = field_offsets[table], field_offsets[table + 1]
            first_id = offsets[first_field * batch_size]
            unique_ids, inverse = unique_with_inverse(ids[first_id : offsets[stop_field * batch_size]])
            grads = np.zeros((len(unique_ids), dim), np.float32)
            for field in range(first_field, stop_field):
                for row in range(batch_size):
                    for index in range(
                        offsets[uint64(field * batch_size + row)], offsets[uint64(field * batch_size + row + 1)]
                    ):
                        unique_index = inverse[uint64(index - first_id)]
                        weight = weights[uint64(index)] if len(weights) else np.float32(1)
                        for k in range(0, dim, 4):
                            grad = load(flat_grads, row, field * dim + k, 4)
                            store(grads, unique_index, k, multiply_add(load(grads, unique_index, k, 4), weight, grad))
            first_row = first_rows[first_field]
            _adagrad_step(vectors[first_row:], squared_grads[first_row:], unique_ids, grads, lr, epsilon)


@compiled
def unique_with_inverse(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique(ids, return_inverse=True)`, but by hashing: the unique ids are in order of first appearance."""
    bits = int(np.log2(len(ids) + 1)) + 2
    hash_table = np.full(1 << bits, -1, np.int32)
    unique_ids = np.empty_like(ids)
    inverse = np.empty(len(ids), np.int32)
    count = 0
    for index, value in enumerate(ids):
        slot = scratch_slot(value, bits)
        while hash_table[slot] >= 0 and unique_ids[uint64(hash_table[slot])] != value:
            slot = (slot + uint64(1)) & uint64(len(hash_table) - 1)
        if hash_table[slot] < 0:
            hash_table[slot] = count
            unique_ids[count] = value
            count += 1
        inverse[index] = hash_table[slot]
    return unique_ids[:count], inverse


@partial(compiled, error_model="numpy")
def _adagrad_step(
    vectors: np.ndarray,
    squared_grads: np.ndarray,
    row_indices: np.ndarray,
    grads: np.ndarray,
    lr: np.float32,
    epsilon: np.float32,
) -> None:
    """Updates the table at `row_indices`, and overwrites `grads` [rows, dim].

    The rows' state is gathered first, so that their cache misses overlap and the arithmetic is one loop.
    """
    gathered = np.empty_like(grads)
    for index, row in enumerate(row_indices):
        for k in range(0, grads.shape[1], 4):
            store(gathered, index, k, load(squared_grads, row, k, 4))
    flat_grads, flat_squares = grads.ravel(), gathered.ravel()
    for k in range(len(flat_squares)):
        flat_squares[k] += flat_grads[k] * flat_grads[k]
        flat_grads[k] /= np.sqrt(flat_squares[k]) + epsilon
    for index, row in enumerate(row_indices):
        for k in range(0, grads.shape[1], 4):
            store(squared_grads, row, k, load(gathered, index, k, 4))
            store(vectors, row, k, multiply_add(load(vectors, row, k, 4), -lr, load(grads, index, k, 4)))
