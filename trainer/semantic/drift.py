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
OUTLIER_ERROR_RATIO = 2
OUTLIER_ERROR_MARGIN = 0.05
"""New items get a warning if their error after the first level is over the ratio times the known items', plus this."""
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
    """Raises if the vectors' length is not the one that was fitted on."""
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
    """Raises unless enough of the items that have codes still get the same first code from their vectors.

    Returns, for each level, the share of those items whose codes agree down to it, or None if all items are new.
    """
    rows = fit.assignment.rows_of(items.ids)
    known = rows >= 0
    needed = min(MIN_KNOWN_ITEMS, len(fit.assignment.ids))
    if min_agreement and known.sum() < needed:
        raise RecmillError(
            f"{items.origin} has {plural(int(known.sum()), 'item')} with codes, too few to tell whether its vectors "
            f"are of the space that the codebooks were fitted on. Include {needed} or more, or {REFIT_ADVICE}. "
            "If you know that they are, set semantic_ids.min_agreement to 0."
        )
    if not known.any():
        return None
    agrees = np.logical_and.accumulate(quantized.codes[known] == fit.assignment.nearest_codes[rows[known]], axis=1)
    shares = agrees.mean(axis=0)
    if shares[0] < min_agreement:
        raise RecmillError(
            f"The vectors have moved since the codebooks were fitted on {fit.record.origin}: in {items.origin}, "
            f"{shares[0]:.1%} of the {known.sum():,} items with codes still lead to their first code, and "
            f"semantic_ids.min_agreement is {min_agreement:.1%}. New items would not get the codes of items like them. "
            f"Give vectors of the earlier space, or {REFIT_ADVICE}."
        )
    if moved := int((~agrees[:, -1]).sum()):
        by_level = ", ".join(f"{share:.1%}" for share in shares)
        warn(
            f"The vectors of {moved:,} of {plural(len(agrees), 'item')} with codes have moved, and now lead to other "
            f"codes. Those items keep the ones they have. Agreement by level: {by_level}."
        )
    if not known.all():
        dim = items.vectors.shape[1]
        new_error = quantized.errors[~known, 1].mean() / dim
        known_error = quantized.errors[known, 1].mean() / dim
        if new_error > OUTLIER_ERROR_RATIO * known_error + OUTLIER_ERROR_MARGIN:
            warn(
                f"The new items lie far from every code: their first leaves an error of {new_error:.0%}, against "
                f"{known_error:.0%} for the others. Check that their vectors were made the same way, or {REFIT_ADVICE}."
            )
    return [float(share) for share in shares]
