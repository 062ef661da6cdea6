"""Simulated items in four far clusters, each of four near ones."""

import numpy as np
import pyarrow as pa

from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.fitting import fit_quantizer
from trainer.semantic.inputs import ItemVectors

DIM = 12


def clustered(count=400):
    """Their ids, their vectors, and each one's far and near cluster. A larger count only adds items."""
    planted = np.random.default_rng(0)
    far, near = planted.normal(size=(4, DIM)) * 4, planted.normal(size=(4, DIM))
    number = np.arange(count)
    vectors = far[number % 4] + near[number // 4 % 4] + 0.1 * planted.normal(size=(count, DIM))
    return [f"{n:04d}" for n in number], vectors.astype(np.float32), number % 4, number // 4 % 4


def items_of(vectors):
    return ItemVectors(
        "id", pa.array([f"{n:04d}" for n in range(len(vectors))]), vectors.astype(np.float32), "simulated"
    )


def fit_on(vectors, **settings):
    """A quantizer fitted on the vectors, with these keys of `semantic_ids:`."""
    return fit_quantizer(items_of(vectors), SemanticIdsSpec.parse(settings))
