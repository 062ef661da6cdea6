"""Measures how evenly the codebooks are used, how much error they leave, and how often items collide."""

from typing import Any

import numpy as np

from trainer.semantic.assignment import CodeAssignment
from trainer.semantic.collisions import bucket_ids


def codebook_report(assignment: CodeAssignment, errors: np.ndarray) -> dict[str, Any]:
    """The measures that docs/reference/semantic-id-files.md lists, counted before any reassignment.

    `errors` are the `QuantizedVectors.errors` of this run's vectors, which may cover only some of the items.

    In the result, `used` is the share of codes in use, and `largest_bucket` the most items that share all their codes.
    """
    total_errors = errors.sum(axis=0, dtype=np.float64)
    item_count = len(assignment.ids)
    levels = []
    for level, size in enumerate(assignment.quantizer.sizes):
        counts = np.bincount(assignment.nearest_codes[:, level])
        shares = counts[counts > 0] / item_count
        levels.append(
            {
                "codes": size,
                "used": len(shares) / size,
                "perplexity": float(np.exp(-(shares * np.log(shares)).sum())),
                "largest_share": float(shares.max()),
                "error": float(total_errors[level + 1] / (total_errors[0] or 1)),
            }
        )
    bucket_sizes = np.bincount(bucket_ids(assignment.nearest_codes))
    return {
        "items": item_count,
        "levels": levels,
        "collision_rate": 1 - len(bucket_sizes) / item_count,
        "largest_bucket": int(bucket_sizes.max()),
        "reassigned": int((assignment.codes[:, -1] != assignment.nearest_codes[:, -1]).sum()),
        "with_ordinal": int((assignment.ordinals > 0).sum()),
    }
