"""DeepFM's use of its embeddings: the factorization machine's logit, and the MLP's input."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from trainer.kernels.dispatch import can_use_kernel, kernel
from trainer.kernels.simd import load, multiply_add, store, zeros

TILE = 64


def deepfm_inputs(embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """A row of `embeddings` [batch, fields, dim + 4] is a vector, its first-order weight, and padding.

    Gives the sum of those weights and of all pairs' dot products [batch], and the vectors followed by the numbers.
    """
    if can_use_kernel(embeddings) and dim % 4 == 0 and embeddings.shape[2] == dim + 4:
        return _Fused.apply(embeddings.contiguous(), numbers.contiguous(), dim)
    return plain_deepfm_inputs(embeddings, numbers, dim)


def plain_deepfm_inputs(embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    vectors, weights = embeddings[:, :, :dim], embeddings[:, :, dim]
    return weights.sum(1) + sum_pairwise_dots(vectors), torch.cat([vectors.flatten(1), numbers], 1)


def sum_pairwise_dots(vectors: Tensor) -> Tensor:
    """Of all pairs among [batch, fields, dim], in linear time."""
    return (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        rows, fields, _ = embeddings.shape
        logits, sums = embeddings.new_empty(rows), embeddings.new_empty(rows, dim)
        flat = embeddings.new_empty(rows, fields * dim + numbers.shape[1])
        _forward(embeddings, numbers, logits, flat, sums)
        context.save_for_backward(embeddings, sums)
        return logits, flat

    @staticmethod
    def backward(context: Any, of_logits: Tensor, of_flat: Tensor) -> tuple[Tensor, Tensor, None]:
        embeddings, sums = context.saved_tensors
        gradient = torch.empty_like(embeddings)
        _backward(embeddings, sums, of_logits.contiguous(), of_flat.contiguous(), gradient)
        return gradient, of_flat[:, embeddings.shape[1] * sums.shape[1] :], None


@kernel
def _forward(
    embeddings: np.ndarray, numbers: np.ndarray, logits: np.ndarray, flat: np.ndarray, sums: np.ndarray
) -> None:
    fields, dim = np.uint64(embeddings.shape[1]), np.uint64(sums.shape[1])
    for tile in prange(-(-len(flat) // TILE)):
        dots = np.empty(dim, np.float32)
        for row in range(tile * TILE, min((tile + 1) * TILE, len(flat))):
            own, out, total, logit = embeddings[row], flat[row], sums[row], np.float32(0)
            for k in range(dim):
                total[k] = dots[k] = 0
            for field in range(fields):
                for k in range(dim):
                    out[field * dim + k] = value = own[field, k]
                    dots[k] += value * total[k]
                    total[k] += value
                logit += own[field, dim]
            for k in range(dim):
                logit += dots[k]
            for k in range(np.uint64(numbers.shape[1])):
                out[fields * dim + k] = numbers[row, k]
            logits[row] = logit


@kernel
def _backward(
    embeddings: np.ndarray, sums: np.ndarray, of_logits: np.ndarray, of_flat: np.ndarray, gradient: np.ndarray
) -> None:
    (rows, fields, width), dim = embeddings.shape, sums.shape[1]
    given, out = embeddings.reshape(rows, -1), gradient.reshape(rows, -1)
    for row in prange(rows):
        scale = of_logits[row]
        for field in range(fields):
            for k in range(0, dim, 4):
                of_others = multiply_add(load(sums, row, k, 4), -1, load(given, row, field * width + k, 4))
                store(
                    out, row, field * width + k, multiply_add(load(of_flat, row, field * dim + k, 4), scale, of_others)
                )
            store(out, row, field * width + dim, zeros(4))
            out[np.uint64(row), np.uint64(field * width + dim)] = scale
