"""Decides what retention takes from each day."""

from collections.abc import Collection, Mapping
from datetime import date
from itertools import pairwise
from typing import Any

from features.config.pipeline import RetentionSpec
from features.store.delayed_labels import days_needed_for_labels
from features.store.manifest import Manifest


def plan_retention(
    manifests: Mapping[date, Manifest], rules: RetentionSpec, needed: Collection[date]
) -> list[Manifest]:
    """The next manifest of each day that loses something. A day keeps a manifest, or the next job would build it again.

    The `needed` days stay whole. So does the state that a kept day went on from, so that it can be built again.
    """
    filled = [day for day, manifest in manifests.items() if manifest.rows or manifest.expired_rows]

    def newest(count: int | None) -> set[date]:
        first = filled[-count] if count and count < len(filled) else date.min
        return {day for day in manifests if day >= first or day in needed}

    def with_predecessors(days: set[date]) -> set[date]:
        return days | {before for before, day in pairwise(manifests) if day in days}

    rows = newest(rules.days) | days_needed_for_labels(manifests, needed)
    past, maps = with_predecessors(rows), with_predecessors(newest(rules.map_days or rules.days))
    changed = []
    for day, manifest in manifests.items():
        lost: dict[str, Any] = {}
        if day not in rows:
            lost |= {"rows": 0, "files": [], "reject_files": [], "sides": [], "catalogue": None}
            lost["expired_rows"] = manifest.expired_rows or manifest.rows
            lost["past"] = {
                name: own.model_copy(update={"reach": None, "chain": own.chain if day in past else []})
                for name, own in manifest.past.items()
            }
        if day not in maps:
            lost["maps"] = {name: own.model_copy(update={"chain": []}) for name, own in manifest.maps.items()}
        if manifest.model_copy(update=lost) != manifest:
            changed.append(manifest.model_copy(update=lost | {"number": manifest.number + 1}))
    return changed
