"""RQ-KMeans: fits each level's codebook by k-means on the residuals of the levels before it."""

import math
from collections.abc import Sequence

import faiss
import numpy as np

from trainer.semantic.quantizer import nearest_codes, unit_vectors

MAX_RESTARTS = 8
RESTART_BUDGET = 2**28
"""Upper limit on restarts x items x dim x codes.

Small problems get more restarts, because one bad centre matters when there are few.
"""


def residual_kmeans(
    sample: np.ndarray, codebook_sizes: Sequence[int], iterations: int, seed: int, normalize_residuals: bool = False
) -> list[np.ndarray]:
    """A codebook [codes, dim] for each level, from float32 [items, dim]."""
    codebooks = []
    residual = sample
    for level, code_count in enumerate(codebook_sizes):
        kmeans = faiss.Kmeans(
            sample.shape[1],
            code_count,
            niter=iterations,
            nredo=min(max(RESTART_BUDGET // (sample.size * code_count), 1), MAX_RESTARTS),
            seed=seed + level,
            # From random points, two centres often start in one cluster and stay there.
            init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
            min_points_per_centroid=1,
            max_points_per_centroid=math.ceil(len(sample) / code_count),  # so that FAISS uses the whole sample
        )
        kmeans.train(residual)
        codebook = np.array(kmeans.centroids)
        codebooks.append(codebook)
        residual = residual - codebook[nearest_codes(residual, codebook)]
        residual = unit_vectors(residual) if normalize_residuals else residual
    return codebooks
