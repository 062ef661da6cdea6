"""Summed bags and their Adagrad update, on the memory of an fbgemm module, which is the plain form.

fbgemm's CPU code sorts a batch's ids to add up the gradients of each row. These kernels add them up by hashing.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from features.zch.layout import first_slot
from trainer.kernels.dispatch import kernel

U = np.uint64
TILE = 128


class AdagradBags:
    """For float32 tables of one width, each with its features side by side. Ids are not checked."""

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
    rows, dim = len(pooled), U(pooled.shape[2])
    for tile in prange(-(-rows // TILE)):
        pooled[tile * TILE : (tile + 1) * TILE].ravel()[:] = 0
        for field in range(len(first_rows)):
            for row in range(tile * TILE, min((tile + 1) * TILE, rows)):
                for place in range(U(offsets[field * rows + row]), U(offsets[field * rows + row + 1])):
                    source, weight = (
                        U(first_rows[field] + ids[place]),
                        weights[place] if len(weights) else np.float32(1),
                    )
                    for k in range(dim):
                        pooled[U(row), U(field), k] += weight * vectors[source, k]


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
    rows, dim = len(gradient), U(gradient.shape[2])
    for thread in prange(threads):
        for table in range(np.int64(thread), len(first_fields) - 1, threads):
            fields = range(first_fields[table], first_fields[table + 1])
            most = offsets[fields.stop * rows] - offsets[fields.start * rows]
            bits = int(np.log2(most + 1)) + 2
            slots, distinct = np.full(1 << bits, -1, np.int32), np.empty(most, np.int64)
            sums, count = np.empty((most, gradient.shape[2]), np.float32), 0
            for field in fields:
                for row in range(rows):
                    for place in range(U(offsets[field * rows + row]), U(offsets[field * rows + row + 1])):
                        slot = first_slot(ids[place], bits)
                        while slots[slot] >= 0 and distinct[U(slots[slot])] != ids[place]:
                            slot = (slot + U(1)) & U(len(slots) - 1)
                        if slots[slot] < 0:
                            slots[slot], distinct[count] = count, ids[place]
                            for k in range(dim):
                                sums[U(count), k] = 0
                            count += 1
                        own, weight = U(slots[slot]), weights[place] if len(weights) else np.float32(1)
                        for k in range(dim):
                            sums[own, k] += weight * gradient[U(row), U(field), k]
            for n in range(U(count)):
                target = U(first_rows[fields.start] + distinct[n])
                for k in range(dim):
                    squares[target, k] += sums[n, k] * sums[n, k]
                for k in range(dim):
                    vectors[target, k] -= lr * sums[n, k] / (np.sqrt(squares[target, k]) + epsilon)
