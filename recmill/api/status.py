"""`recmill status`: the store's days, tables and features, and the models. It reads manifests, and no rows."""

from datetime import date, timedelta
from pathlib import Path
from typing import Any

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.io.file_listing import list_files
from features.quality.day_statistics import feature_statistics, table_statistics
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import read_leases
from features.store.manifest import Manifest
from features.store.staleness import stale_days
from features.store.store import Store
from features.store.verdicts import VerdictLog
from recmill import environment
from spark_jobs.planning.late_rows import FILES_CHANGED
from spark_jobs.planning.passes import PassPlan, days_between
from spark_jobs.planning.request import StoredDays
from trainer.checkpoint.records import newest_checkpoints
from trainer.config.pipeline import Pipeline

WEEK = timedelta(7)


def store_status(pipeline: Pipeline, days: Days) -> dict[str, Any]:
    """Tables and features are those of the newest of the days that has rows."""
    data, store = pipeline.data, Store(pipeline.data.store)
    stored = store.manifests()
    newest = next((each for day, each in reversed(stored.items()) if day in days and each.rows), None)
    writer = max(read_leases(store.root).values(), key=lambda claim: claim.renewed, default=None)
    return {
        "store": str(store.root),
        "days": [
            {"day": str(day), "state": state, "reason": reason} | _figures(stored.get(day))
            for day, (state, reason) in _states(data, stored, VerdictLog.for_pipeline(store, data)).items()
            if day in days
        ],
        "day": newest and str(newest.day),
        "tables": table_statistics(newest) if newest else {},
        "features": feature_statistics(newest, (m for d, m in stored.items() if newest.day - WEEK <= d < newest.day))
        if newest
        else {},
        "writer": writer and writer.model_dump(include={"command", "host", "pid"}) | {"alive": writer.alive},
        "checkpoints": {
            name: {"number": record.number, "trained_to": str(record.map_day), "steps": record.steps}
            for name, record in newest_checkpoints(store).items()
        },
    } | _versions(pipeline)


def _states(data: DataPipeline, stored: StoredDays, verdicts: VerdictLog) -> dict[date, tuple[str, str | None]]:
    source, meaning, stale = PassPlan(Days(), []), data.data_spec(), stale_days(stored)
    if data.source.by_folder:
        try:
            source = PassPlan(Days(), list_files(str(data.source.path), "source.path"))
        except RecmillError as error:
            warn(str(error))
    known = sorted({*stored, *filter(None, source.files_by_day)})
    fitted = max(stored.values(), key=lambda manifest: manifest.fit or "").fit_fingerprints if stored else {}

    held, skipped = verdicts.bad_days(stored)

    def state(day: date) -> tuple[str, str | None]:
        if (manifest := stored.get(day)) is None:
            return "gap" if day in data.source.gaps else "not built" if day in source.files_by_day else "missing", None
        if manifest.expired_rows is not None:
            return "expired", None
        if changes := manifest.changed_keys(meaning):
            return "outdated", f"the pipeline has changed: {', '.join(changes)}"
        if refitted := [name for name, own in manifest.fit_fingerprints.items() if fitted.get(name, own) != own]:
            return "outdated", f"there is a newer fit of {', '.join(refitted)}"
        if day in source.files_by_day and manifest.input_fingerprint != source.fingerprint_of(day):
            return "changed", FILES_CHANGED
        if verdict := held.get(day) or skipped.get(day):
            return "broken" if day in held else "set aside", "; ".join(verdict.reasons)
        return ("stale", stale[day]) if day in stale else ("ready", None)

    # Where times decide the day, a day without events is no fault.
    listed = days_between(known[0], known[-1]) if known else []
    return {day: state(day) for day in listed if source.dated or day in stored or day in data.source.gaps}


def _figures(manifest: Manifest | None) -> dict[str, Any]:
    if manifest is None:
        return {"rows": None, "rejects": None, "tables": {}}
    return {
        "rows": manifest.expired_rows or manifest.rows,
        "rejects": manifest.rejected,
        **({"duplicates": manifest.duplicates} if manifest.duplicates else {}),
        **(
            {"open": opened}
            if (opened := {n: manifest.columns[n].missing for n in manifest.outcomes if manifest.rows})
            else {}
        ),
        "tables": table_statistics(manifest),
    }


def _versions(pipeline: Pipeline) -> dict[str, int | None]:
    found: dict[str, int | None] = {"version": None, "champion": None}
    uri = pipeline.tracking_uri
    unused = uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).exists()
    if unused or not environment.can_score():
        return found
    from trainer.tracking.registry import Registry

    try:
        registry = Registry(pipeline)
        versions = {"version": registry.newest(), "champion": registry.champion()}
    except RecmillError as error:
        warn(str(error))
        return found
    return {role: version.number if version else None for role, version in versions.items()}
