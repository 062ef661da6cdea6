"""Keeps point-in-time features correct when a day is set aside as bad, or is accepted again.

The events of a day that is set aside are withdrawn from the features' state. When the day is accepted again, a rebuild
restores them. Both changes make stale the later days whose features cover those events, so these are rebuilt too.
"""

from collections.abc import Callable, Collection, Mapping
from datetime import date

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.runtime.console import say, warn
from features.store.maintenance.writer_lease import hold_writer_lease
from features.store.manifest import Manifest, PointInTimeRecord
from features.store.staleness import days_to_refresh, with_lineage
from features.store.store import Store
from features.store.verdicts import VerdictLog
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.planning.build_plan import next_serial
from spark_jobs.planning.request import BuildRequest


def recompute_stale_days(pipeline: DataPipeline, build: Callable[[BuildRequest], object], always: bool) -> None:
    """Withdraws and restores days' events. Then rebuilds every stale day, if any events changed or `always` is set."""
    store = Store(pipeline.store)
    if not pipeline.point_in_time or not (always or (store.root / "verdicts").exists()):
        return
    must_refresh = always
    # A refresh may rebuild a day that is set aside, whose events must then be withdrawn again.
    for _ in range(2 + len(_days_set_aside(pipeline, store))):
        set_aside = _days_set_aside(pipeline, store)
        stored = store.manifests()
        days_without_folders = JobInputs(pipeline).days_without_folders(stored) if pipeline.source.by_folder else set()
        for day in _days_to_restore(stored, {*set_aside, *days_without_folders}):
            build(BuildRequest(Days(day, day), "rebuild"))
            must_refresh = True
        if _withdraw_events(store, set_aside):
            must_refresh = True
        days = days_to_refresh(store.manifests(), Days(), fixed=days_without_folders) if must_refresh else []
        if not days:
            return
        build(BuildRequest(Days(days[0], days[-1]), mend_only=True))


def pending_event_changes(
    pipeline: DataPipeline, stored: Mapping[date, Manifest], days_without_folders: Collection[date]
) -> tuple[list[date], list[date]]:
    """Returns the days whose events `recompute_stale_days` would withdraw, and those that it would restore."""
    if not pipeline.point_in_time:
        return [], []
    set_aside = _days_set_aside(pipeline, Store(pipeline.store))
    to_withdraw = [
        day
        for day in set_aside
        if _events_still_count(stored[day]) and _can_withdraw(stored[day], _state_before(day, stored))
    ]
    return to_withdraw, _days_to_restore(stored, {*set_aside, *days_without_folders})


def _days_to_restore(stored: Mapping[date, Manifest], left_alone: Collection[date]) -> list[date]:
    return [
        day
        for day, manifest in stored.items()
        if any(record.withdrawn for record in manifest.past.values())
        and _has_events(manifest)
        and day not in left_alone
    ]


def _state_before(day: date, stored: Mapping[date, Manifest]) -> Mapping[str, PointInTimeRecord]:
    earlier_days = [earlier for earlier in stored if earlier < day]
    return stored[max(earlier_days)].past if earlier_days else {}


def _can_withdraw(manifest: Manifest, previous: Mapping[str, PointInTimeRecord]) -> bool:
    return all(name in previous and previous[name].chain for name in manifest.past)


def _days_set_aside(pipeline: DataPipeline, store: Store) -> list[date]:
    _, set_aside = VerdictLog.for_pipeline(store, pipeline).bad_days(store.manifests())
    return list(set_aside)


def _has_events(manifest: Manifest) -> bool:
    """With `source.samples`, a day may have events and no rows."""
    has_recorded_events = any(record.events or record.withdrawn for record in manifest.past.values())
    return bool(manifest.rows) or (has_recorded_events and manifest.expired_rows is None)


def _events_still_count(manifest: Manifest) -> bool:
    return _has_events(manifest) and not all(record.withdrawn for record in manifest.past.values())


def _withdraw_events(store: Store, days: list[date]) -> bool:
    """Resets each day's point-in-time state to the previous day's, keeping its rows. Returns whether any changed."""
    stored = store.manifests()
    days = [day for day in days if _events_still_count(stored[day])]
    if not days:
        return False
    changed = False
    with hold_writer_lease(store.root, "fg") as lease:
        stored = store.manifests()
        for day in days:
            manifest = stored[day]
            previous = _state_before(day, stored)
            if not _can_withdraw(manifest, previous):
                warn(f"{day} has no day before it, so its events stay in the point-in-time features.")
                continue
            update = {
                "past": _withdrawn_records(manifest.past, previous),
                "job": manifest.job.model_copy(update={"id": lease.job, "serial": next_serial(stored)}),
                "number": manifest.number + 1,
            }
            manifest = with_lineage(manifest.model_copy(update=update), stored)
            lease.require_held()
            store.commit(manifest)
            stored[day] = manifest
            changed = True
            say(f"The events of {day}, which is set aside, no longer count for the point-in-time features.")
    return changed


def _withdrawn_records(
    records: Mapping[str, PointInTimeRecord], previous: Mapping[str, PointInTimeRecord]
) -> dict[str, PointInTimeRecord]:
    no_events = {"events": None, "latest": None, "reach": None, "withdrawn": True}
    return {
        name: record.model_copy(update=no_events | {"chain": previous[name].chain, "so_far": previous[name].so_far})
        for name, record in records.items()
    }
