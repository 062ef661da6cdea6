"""RQ-KMeans: each level is k-means on what the levels before it left."""

from collections.abc import Sequence

import faiss
import numpy as np

from trainer.semantic.quantizer import nearest_codes, unit

MOST_STARTS, CHEAP_WORK = 8, 2**28
"""A small problem is solved from several starts, as one misplaced centre among few costs much."""


def residual_kmeans(
    sample: np.ndarray, sizes: Sequence[int], iterations: int, seed: int, normalize_residuals: bool = False
) -> list[np.ndarray]:
    """A codebook [size, dim] for each level, from float32 [items, dim]."""
    codebooks, residual = [], sample
    for level, size in enumerate(sizes):
        kmeans = faiss.Kmeans(
            sample.shape[1],
            size,
            niter=iterations,
            nredo=min(max(CHEAP_WORK // (sample.size * size), 1), MOST_STARTS),
            seed=seed + level,
            # From random points, two centres often start in one cluster and stay there.
            init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
            min_points_per_centroid=1,
            max_points_per_centroid=-(-len(sample) // size),
        )
        kmeans.train(residual)
        codebooks.append(codebook := np.array(kmeans.centroids))
        residual = residual - codebook[nearest_codes(residual, codebook)]
        residual = unit(residual) if normalize_residuals else residual
    return codebooks
