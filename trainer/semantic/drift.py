"""Decides whether stored codebooks may code today's vectors."""

from typing import Any

import numpy as np

from features.runtime.console import plural, warn
from features.runtime.errors import RecmillError
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.inputs import Items
from trainer.semantic.quantizer import Coded
from trainer.semantic.stored import SemanticFit

LEAST_WITNESSES = 20
FOREIGN_ERROR, NEGLIGIBLE_ERROR = 2, 0.05
"""New items are strangers if their first code leaves so many times the error of the others, and this much more."""
REFIT = "add --refit, which changes every item's codes"


def require_same_settings(fit: SemanticFit, spec: SemanticIdsSpec) -> None:
    sizes = fit.assigned.quantizer.sizes
    then: dict[str, Any] = fit.record.settings | {"codebooks": sizes}
    now = spec.meaning() | {"codebooks": spec.codebooks or sizes}
    if changed := sorted(key for key in then | now if then.get(key) != now.get(key)):
        listed = ", ".join(f"{key} was {then.get(key, 'the default')}" for key in changed)
        raise RecmillError(
            f"semantic_ids has changed since the codebooks were fitted: {listed}. Undo that, or {REFIT}."
        )


def require_same_dim(fit: SemanticFit, items: Items) -> None:
    if (dim := items.vectors.shape[1]) != (fitted := fit.assigned.quantizer.dim):
        raise RecmillError(
            f"The vectors of {items.origin} have {dim:,} numbers, and the codebooks were fitted on {fitted:,}, from "
            f"{fit.record.origin}. Give vectors like those, or {REFIT}."
        )


def require_same_space(fit: SemanticFit, items: Items, coded: Coded, least: float) -> list[float] | None:
    """The items that have codes are the witnesses: in the same space, their vectors lead to the same codes.

    Gives, for each level, the share of them that agree down to it.
    """
    places = fit.assigned.places(items.ids)
    known, needed = places >= 0, min(LEAST_WITNESSES, len(fit.assigned.ids))
    if least and known.sum() < needed:
        raise RecmillError(
            f"{items.origin} has {plural(int(known.sum()), 'item')} with codes, too few to tell whether its vectors "
            f"are of the space that the codebooks were fitted on. Include {needed} or more, or {REFIT}. If you know "
            "that they are, set semantic_ids.min_agreement to 0."
        )
    if not known.any():
        return None
    same = np.logical_and.accumulate(coded.codes[known] == fit.assigned.nearest[places[known]], axis=1)
    shares = same.mean(axis=0)
    if shares[0] < least:
        raise RecmillError(
            f"The vectors have moved since the codebooks were fitted on {fit.record.origin}: in {items.origin}, "
            f"{shares[0]:.1%} of the {known.sum():,} items with codes still lead to their first code, and "
            f"semantic_ids.min_agreement is {least:.1%}. New items would not get the codes of items like them. "
            f"Give vectors of the earlier space, or {REFIT}."
        )
    if moved := int((~same[:, -1]).sum()):
        warn(
            f"The vectors of {moved:,} of {plural(len(same), 'item')} with codes have moved, and now lead to other "
            f"codes. Those items keep the ones they have. Agreement by level: {', '.join(f'{s:.1%}' for s in shares)}."
        )
    if not known.all():
        theirs, ours = (coded.errors[rows, 1].mean() / items.vectors.shape[1] for rows in (~known, known))
        if theirs > FOREIGN_ERROR * ours + NEGLIGIBLE_ERROR:
            warn(
                f"The new items lie far from every code: their first leaves an error of {theirs:.0%}, against "
                f"{ours:.0%} for the others. Check that their vectors were made the same way, or {REFIT}."
            )
    return [float(share) for share in shares]
