"""Simulated item vectors in four clusters that are far apart, each made of four sub-clusters that are near."""

import numpy as np
import pyarrow as pa

from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.fitting import fit_quantizer
from trainer.semantic.inputs import ItemVectors

DIM = 12


def clustered_items(count=400):
    """Returns the items' ids, their vectors, and each item's far cluster and near sub-cluster.

    A larger count adds items and leaves the first ones unchanged.
    """
    rng = np.random.default_rng(0)
    far_centres = rng.normal(size=(4, DIM)) * 4
    near_offsets = rng.normal(size=(4, DIM))
    indices = np.arange(count)
    vectors = far_centres[indices % 4] + near_offsets[indices // 4 % 4] + 0.1 * rng.normal(size=(count, DIM))
    return [f"{n:04d}" for n in indices], vectors.astype(np.float32), indices % 4, indices // 4 % 4


def as_item_vectors(vectors):
    return ItemVectors(
        "id", pa.array([f"{n:04d}" for n in range(len(vectors))]), vectors.astype(np.float32), "simulated"
    )


def fit_on(vectors, **settings):
    """A quantizer fitted on the vectors, with these keys of `semantic_ids:`."""
    return fit_quantizer(as_item_vectors(vectors), SemanticIdsSpec.parse(settings))
