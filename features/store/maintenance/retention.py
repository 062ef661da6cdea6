"""Applies the `retention:` section: decides which days lose their rows, point-in-time state and ZCH maps."""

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
    """Returns the next manifest of each day that loses something. Without one, the next job would build the day again.

    The `needed` days stay whole. So does the state that a kept day continued, so that the day can be built again.
    """
    days_with_rows = [day for day, manifest in manifests.items() if manifest.rows or manifest.expired_rows]

    def newest_or_needed(count: int | None) -> set[date]:
        first = days_with_rows[-count] if count and count < len(days_with_rows) else date.min
        return {day for day in manifests if day >= first or day in needed}

    def with_predecessors(days: set[date]) -> set[date]:
        return days | {before for before, day in pairwise(manifests) if day in days}

    keep_rows = newest_or_needed(rules.days) | days_needed_for_labels(manifests, needed)
    keep_state = with_predecessors(keep_rows)
    keep_maps = with_predecessors(newest_or_needed(rules.map_days or rules.days))
    next_manifests = []
    for day, manifest in manifests.items():
        update: dict[str, Any] = {}
        if day not in keep_rows:
            update |= {"rows": 0, "files": [], "reject_files": [], "sides": [], "catalogue": None}
            update["expired_rows"] = manifest.expired_rows or manifest.rows
            update["past"] = {
                name: record.model_copy(update={"reach": None, "chain": record.chain if day in keep_state else []})
                for name, record in manifest.past.items()
            }
        if day not in keep_maps:
            update["maps"] = {name: record.model_copy(update={"chain": []}) for name, record in manifest.maps.items()}
        if manifest.model_copy(update=update) != manifest:
            next_manifests.append(manifest.model_copy(update=update | {"number": manifest.number + 1}))
    return next_manifests
