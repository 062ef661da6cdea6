"""Plans what the `retention:` section deletes: which days lose their rows, point-in-time state and ZCH maps."""

from collections.abc import Collection, Mapping
from datetime import date
from itertools import pairwise
from typing import Any

from features.config.pipeline import RetentionSpec
from features.store.delayed_labels import days_needed_for_labels
from features.store.manifest import Manifest


def plan_retention(
    manifests: Mapping[date, Manifest], rules: RetentionSpec, protected_days: Collection[date]
) -> list[Manifest]:
    """Returns a new manifest revision for each day that loses data. `manifests` must be in date order.

    Such a day keeps a manifest so that the next job does not build it again. `protected_days` lose nothing. The day
    before a kept day keeps its state and maps too, as rebuilding a day starts from them.
    """
    days_built_with_rows = [day for day, manifest in manifests.items() if manifest.built_rows]

    def newest_or_protected(count: int | None) -> set[date]:
        first = days_built_with_rows[-count] if count and count < len(days_built_with_rows) else date.min
        return {day for day in manifests if day >= first or day in protected_days}

    def with_predecessors(days: set[date]) -> set[date]:
        return days | {before for before, day in pairwise(manifests) if day in days}

    days_keeping_rows = newest_or_protected(rules.days) | days_needed_for_labels(manifests, protected_days)
    days_keeping_state = with_predecessors(days_keeping_rows)
    days_keeping_maps = with_predecessors(newest_or_protected(rules.map_days or rules.days))
    revisions = []
    for day, manifest in manifests.items():
        update: dict[str, Any] = {}
        if day not in days_keeping_rows:
            # `past` is the point-in-time state. An empty `chain` marks state or a map as deleted, and a `reach` of None
            # says that the day has no rows left that could go stale.
            update |= {"rows": 0, "files": [], "reject_files": [], "sides": [], "catalogue": None}
            update["expired_rows"] = manifest.built_rows
            update["past"] = {
                name: record.model_copy(
                    update={"reach": None, "chain": record.chain if day in days_keeping_state else []}
                )
                for name, record in manifest.past.items()
            }
        if day not in days_keeping_maps:
            update["maps"] = {name: record.model_copy(update={"chain": []}) for name, record in manifest.maps.items()}
        if manifest.model_copy(update=update) != manifest:
            revisions.append(manifest.model_copy(update=update | {"number": manifest.number + 1}))
    return revisions
