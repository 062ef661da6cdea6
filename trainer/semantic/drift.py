"""Checks that stored codebooks suit today's settings and vectors, before they code new items."""

from typing import Any

import numpy as np

from features.runtime.console import plural, warn
from features.runtime.errors import RecmillError
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.fit_file import SemanticFit
from trainer.semantic.inputs import ItemVectors
from trainer.semantic.quantizer import QuantizedVectors

MIN_KNOWN_ITEMS = 20
"""The fewest items with codes that are needed to tell whether the vectors have moved."""
OUTLIER_ERROR_RATIO = 2
"""New items are outliers if their quantization error exceeds this many times that of known items, plus a margin."""
OUTLIER_ERROR_MARGIN = 0.05
"""Warn if the new items' error after the first level exceeds the ratio times the known items' error, plus this."""
REFIT_ADVICE = "add --refit, which changes every item's codes"


def require_same_settings(fit: SemanticFit, spec: SemanticIdsSpec) -> None:
    """Raises if a setting that decides the codes has changed since the fit."""
    sizes = fit.assignment.quantizer.sizes
    stored: dict[str, Any] = fit.record.settings | {"codebooks": sizes}
    current = spec.meaning() | {"codebooks": spec.codebooks or sizes}
    if changed := sorted(key for key in stored | current if stored.get(key) != current.get(key)):
        changes = ", ".join(f"{key} was {stored.get(key, 'the default')}" for key in changed)
        raise RecmillError(
            f"semantic_ids has changed since the codebooks were fitted: {changes}. Undo that, or {REFIT_ADVICE}."
        )


def require_same_dim(fit: SemanticFit, items: ItemVectors) -> None:
    """Raises if the vectors' length differs from the length that the codebooks were fitted on."""
    dim = items.vectors.shape[1]
    fitted = fit.assignment.quantizer.dim
    if dim != fitted:
        raise RecmillError(
            f"The vectors of {items.origin} have {dim:,} numbers, and the codebooks were fitted on {fitted:,}, from "
            f"{fit.record.origin}. Give vectors like those, or {REFIT_ADVICE}."
        )


def require_same_space(
    fit: SemanticFit, items: ItemVectors, quantized: QuantizedVectors, min_agreement: float
) -> list[float] | None:
    """Raises unless enough of the items that have codes still get the same first code from their current vectors.

    Returns, for each level, the share of those items whose codes agree up to that level, or None if all items are new.
    """
    row_indices = fit.assignment.rows_of(items.ids)
    is_known = row_indices >= 0
    min_known_count = min(MIN_KNOWN_ITEMS, len(fit.assignment.ids))
    if min_agreement and is_known.sum() < min_known_count:
        raise RecmillError(
            f"{items.origin} has {plural(int(is_known.sum()), 'item')} with codes, too few to tell "
            "whether its vectors are in the space that the codebooks were fitted on. Include "
            f"{min_known_count} or more, or {REFIT_ADVICE}. If you know that they are, set "
            "semantic_ids.min_agreement to 0."
        )
    if not is_known.any():
        return None
    agrees = np.logical_and.accumulate(
        quantized.codes[is_known] == fit.assignment.nearest_codes[row_indices[is_known]], axis=1
    )
    shares = agrees.mean(axis=0)
    if shares[0] < min_agreement:
        raise RecmillError(
            f"The vectors have moved since the codebooks were fitted on {fit.record.origin}: in {items.origin}, "
            f"{shares[0]:.1%} of the {is_known.sum():,} items with codes still lead to their first code, and "
            f"semantic_ids.min_agreement is {min_agreement:.1%}. New items would not get the codes of items like them. "
            f"Give vectors of the earlier space, or {REFIT_ADVICE}."
        )
    if moved_count := int((~agrees[:, -1]).sum()):
        by_level = ", ".join(f"{share:.1%}" for share in shares)
        warn(
            f"The vectors of {moved_count:,} of {plural(len(agrees), 'item')} with codes have moved, and now lead to "
            f"other codes. Those items keep the ones they have. Agreement by level: {by_level}."
        )
    if not is_known.all():
        dim = items.vectors.shape[1]
        new_error = quantized.errors[~is_known, 1].mean() / dim
        known_error = quantized.errors[is_known, 1].mean() / dim
        if new_error > OUTLIER_ERROR_RATIO * known_error + OUTLIER_ERROR_MARGIN:
            warn(
                "The new items lie far from every code: their first code leaves an error of "
                f"{new_error:.0%}, against {known_error:.0%} for the other items. Check that their "
                f"vectors were made the same way, or {REFIT_ADVICE}."
            )
    return [float(share) for share in shares]
