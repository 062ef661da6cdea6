"""DeepFM's two uses of its embeddings, in one pass: the factorization machine's logit, and the MLP's input."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import uint64
from torch import Tensor

from trainer.kernels.dispatch import can_use_kernel, kernel
from trainer.kernels.simd import load, multiply_add, store, zeros

TILE_ROWS = 64


def deepfm_inputs(embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Embeddings [batch, fields, dim + 4], numbers [batch, numbers] -> [batch], [batch, fields * dim + numbers].

    An embedding holds a vector, a first-order weight, and padding. The first result is the FM logit: the sum of the
    first-order weights and of all pairs' dot products. The second is the MLP's input: the vectors, then the numbers.
    """
    if can_use_kernel(embeddings) and dim % 4 == 0 and embeddings.shape[2] == dim + 4:
        return _FusedDeepFmInputs.apply(embeddings.contiguous(), numbers.contiguous(), dim)
    return plain_deepfm_inputs(embeddings, numbers, dim)


def plain_deepfm_inputs(embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`deepfm_inputs` in plain PyTorch."""
    vectors, weights = embeddings[:, :, :dim], embeddings[:, :, dim]
    return weights.sum(1) + sum_pairwise_dots(vectors), torch.cat([vectors.flatten(1), numbers], 1)


def sum_pairwise_dots(vectors: Tensor) -> Tensor:
    """[batch, fields, dim] -> [batch]: the sum of the dot products of all pairs of fields, in linear time."""
    return (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2


class _FusedDeepFmInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, numbers: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """[batch, fields, dim + 4], [batch, numbers] -> [batch], [batch, fields * dim + numbers]"""
        row_count, field_count, _ = embeddings.shape
        logits = embeddings.new_empty(row_count)
        vector_sums = embeddings.new_empty(row_count, dim)
        mlp_input = embeddings.new_empty(row_count, field_count * dim + numbers.shape[1])
        _forward(embeddings, numbers, logits, mlp_input, vector_sums)
        ctx.save_for_backward(embeddings, vector_sums)
        return logits, mlp_input

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor, grad_mlp_input: Tensor) -> tuple[Tensor, Tensor, None]:
        embeddings, vector_sums = ctx.saved_tensors
        grad_embeddings = torch.empty_like(embeddings)
        _backward(embeddings, vector_sums, grad_logits.contiguous(), grad_mlp_input.contiguous(), grad_embeddings)
        return grad_embeddings, grad_mlp_input[:, embeddings.shape[1] * vector_sums.shape[1] :], None


@kernel
def _forward(
    embeddings: np.ndarray, numbers: np.ndarray, logits: np.ndarray, mlp_input: np.ndarray, vector_sums: np.ndarray
) -> None:
    """Fills the last three arrays. Multiplying each vector by the sum of the earlier vectors covers all pairs."""
    field_count, dim = uint64(embeddings.shape[1]), uint64(vector_sums.shape[1])
    for tile in prange(-(-len(mlp_input) // TILE_ROWS)):
        products = np.empty(dim, np.float32)
        for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(mlp_input))):
            vectors, out, running_sum = embeddings[row], mlp_input[row], vector_sums[row]
            logit = np.float32(0)
            for k in range(dim):
                running_sum[k] = products[k] = 0
            for field in range(field_count):
                for k in range(dim):
                    out[field * dim + k] = value = vectors[field, k]
                    products[k] += value * running_sum[k]
                    running_sum[k] += value
                logit += vectors[field, dim]
            for k in range(dim):
                logit += products[k]
            for k in range(uint64(numbers.shape[1])):
                out[field_count * dim + k] = numbers[row, k]
            logits[row] = logit


@kernel
def _backward(
    embeddings: np.ndarray,
    vector_sums: np.ndarray,
    grad_logits: np.ndarray,
    grad_mlp_input: np.ndarray,
    grad_embeddings: np.ndarray,
) -> None:
    """Fills `grad_embeddings`. The logit's derivative by a vector is the sum of the row's other vectors."""
    row_count, field_count, width = embeddings.shape
    dim = vector_sums.shape[1]
    vectors, out = embeddings.reshape(row_count, -1), grad_embeddings.reshape(row_count, -1)
    for row in prange(row_count):
        grad_logit = grad_logits[row]
        for field in range(field_count):
            for k in range(0, dim, 4):
                other_vectors = multiply_add(load(vector_sums, row, k, 4), -1, load(vectors, row, field * width + k, 4))
                grad_from_mlp = load(grad_mlp_input, row, field * dim + k, 4)
                store(out, row, field * width + k, multiply_add(grad_from_mlp, grad_logit, other_vectors))
            store(out, row, field * width + dim, zeros(4))
            out[uint64(row), uint64(field * width + dim)] = grad_logit
