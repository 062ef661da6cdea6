"""How well the codebooks are used, and how often items collide."""

from typing import Any

import numpy as np

from trainer.semantic.assigned import Assigned
from trainer.semantic.collisions import buckets


def report_of(assigned: Assigned, errors: np.ndarray) -> dict[str, Any]:
    """Use and collisions are of every item's nearest codes. `errors` are those of the vectors at hand."""
    totals, items = errors.sum(axis=0, dtype=np.float64), len(assigned.ids)
    levels = []
    for level, size in enumerate(assigned.quantizer.sizes):
        counts = np.bincount(assigned.nearest[:, level])
        shares = counts[counts > 0] / items
        levels.append(
            {
                "codes": size,
                "used": len(shares) / size,
                "perplexity": float(np.exp(-(shares * np.log(shares)).sum())),
                "largest_share": float(shares.max()),
                "error": float(totals[level + 1] / (totals[0] or 1)),
            }
        )
    sizes = np.bincount(buckets(assigned.nearest))
    return {
        "items": items,
        "levels": levels,
        "collision_rate": 1 - len(sizes) / items,
        "largest_bucket": int(sizes.max()),
        "reassigned": int((assigned.codes[:, -1] != assigned.nearest[:, -1]).sum()),
        "with_ordinal": int((assigned.ordinals > 0).sum()),
    }
