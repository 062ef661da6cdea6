"""Keeps point-in-time features true after a day has been rebuilt, set aside or taken back."""

from collections.abc import Callable
from datetime import date
from typing import Any

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.runtime.console import say, warn
from features.store.maintenance.writer_lease import hold_writer_lease
from features.store.manifest import Manifest
from features.store.staleness import days_to_refresh, with_lineage
from features.store.store import Store
from features.store.verdicts import VerdictLog
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.planning.build_plan import BuildRequest, next_serial

Build = Callable[[BuildRequest], dict[str, Any]]


def recompute_stale_days(pipeline: DataPipeline, build: Build, always: bool) -> list[dict[str, Any]]:
    """Gives the result of each build. Unless `always`, it acts only on days that are set aside or taken back."""
    store, results = Store(pipeline.store), list[dict[str, Any]]()
    if not pipeline.past or not (always or (store.root / "verdicts").exists()):
        return results
    # Mending may rebuild a day that is set aside, whose events must then be withdrawn again.
    for _ in range(2 + len(_set_aside(pipeline, store))):
        aside, stored = _set_aside(pipeline, store), store.manifests()
        gone = JobInputs(pipeline).gone(stored) if pipeline.source.by_folder else set()
        back = [
            d
            for d, m in stored.items()
            if d not in {*aside, *gone} and _has_events(m) and any(p.withdrawn for p in m.past.values())
        ]
        results += [build(BuildRequest(Days(day, day), "rebuild")) for day in back]
        always = _withdraw(store, aside) or always or bool(back)
        if not (always and (days := days_to_refresh(store.manifests(), Days(), fixed=gone))):
            break
        results.append(build(BuildRequest(Days(days[0], days[-1]), stored_only=True)))
    return results


def _has_events(manifest: Manifest) -> bool:
    """With `source.samples`, a day may have some and no rows."""
    eventful = any(own.events or own.withdrawn for own in manifest.past.values())
    return bool(manifest.rows) or (eventful and manifest.expired_rows is None)


def _set_aside(pipeline: DataPipeline, store: Store) -> list[date]:
    return list(VerdictLog.on(store, pipeline).bad_days(store.manifests())[1])


def _withdraw(store: Store, days: list[date]) -> bool:
    """Gives each of these days the state of the day before. Its rows stay, and days that saw its events go stale."""
    stored = store.manifests()
    if not (
        days := [
            d for d in days if _has_events(stored[d]) and any(not own.withdrawn for own in stored[d].past.values())
        ]
    ):
        return False
    changed = False
    with hold_writer_lease(store.root, "fg") as claim:
        stored = store.manifests()
        for day in days:
            manifest, before = stored[day], next((stored[d].past for d in reversed(stored) if d < day), {})
            if not all(name in before and before[name].chain for name in manifest.past):
                warn(f"{day} has no day before it, so its events stay in the point-in-time features.")
                continue
            emptied = {"events": None, "latest": None, "reach": None, "withdrawn": True}
            past = {
                name: own.model_copy(update=emptied | {"chain": before[name].chain, "so_far": before[name].so_far})
                for name, own in manifest.past.items()
            }
            job = manifest.job.model_copy(update={"id": claim.job, "serial": next_serial(stored)})
            manifest = with_lineage(
                manifest.model_copy(update={"past": past, "job": job, "number": manifest.number + 1}), stored
            )
            claim.confirm()
            store.commit(manifest)
            stored[day], changed = manifest, True
            say(f"The events of {day}, which is set aside, no longer count for the point-in-time features.")
    return changed
