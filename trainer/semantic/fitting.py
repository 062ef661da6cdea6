"""Draws the sample, sizes the codebooks, and fits them by the chosen method."""

import math

import numpy as np
import pyarrow.compute as pc

from features.runtime.console import plural, say
from features.runtime.errors import RecmillError
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.inputs import Items, read_pairs
from trainer.semantic.kmeans import residual_kmeans
from trainer.semantic.quantizer import Quantizer, Scaling, chunks

LEVELS, IDS_AN_ITEM, VECTORS_A_CODE = 3, 16, 4


def default_sizes(items: int, distinct: int) -> list[int]:
    """Powers of two: 32 for a thousand items, and 256 for a million. `distinct` counts the sample's vectors."""
    power = min(round(math.log2(IDS_AN_ITEM * items) / LEVELS), int(math.log2(distinct / VECTORS_A_CODE)))
    return [2 ** max(power, 1)] * LEVELS


def fit_quantizer(items: Items, spec: SemanticIdsSpec) -> Quantizer:
    # Drawn from the items in the order of their ids, so that the order of a file's rows changes nothing.
    rows = np.random.default_rng(spec.seed).permutation(pc.sort_indices(items.ids).to_numpy())[: spec.sample]
    sample = items.vectors[rows]
    scaling = Scaling.fit(sample, spec.normalize)
    for part in chunks(sample, sample.shape[1]):
        part[:] = scaling(part)

    distinct = len({hash(vector.tobytes()) for vector in sample})
    sizes = spec.codebooks or default_sizes(len(items.ids), distinct)
    if distinct < max(sizes):
        raise RecmillError(
            f"{items.origin}: {plural(distinct, 'distinct vector')} among {plural(len(sample), 'item')} cannot fill "
            f"a codebook of {max(sizes):,}. Give more items{', or lower semantic_ids.codebooks' * (distinct > 1)}."
        )
    say(f"Fitting {' x '.join(map(str, sizes))} codes by {spec.method}, on {plural(len(sample), 'vector')}.")
    if spec.method == "rq_kmeans":
        codebooks = residual_kmeans(sample, sizes, spec.iterations, spec.seed, spec.normalize_residuals)
        return Quantizer(scaling, codebooks, spec.normalize_residuals)

    from trainer.semantic.vae_training import Pairs, fit_vae

    pairs = Pairs(read_pairs(spec.vae.pairs, items), items.vectors, scaling) if spec.vae.pairs else None
    return fit_vae(sample, scaling, sizes, spec, pairs)
