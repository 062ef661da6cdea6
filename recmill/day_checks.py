"""`recmill ready`, `quality` and `accept`: whether a day's data is there, and whether it may be learnt."""

import time
from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import Any

import spark_jobs
from features.columns.days import Days, day_span, describe_days
from features.columns.times import SECOND
from features.config.pipeline import DataPipeline
from features.config.source import InputTableSpec
from features.io.file_listing import NoFiles, list_files, matching_files
from features.quality.gate import check_day_quality, check_historical_days
from features.quality.readiness import missing_inputs
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.verdicts import VerdictLog, describe_remedies
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline


def readiness(data: DataPipeline, day: date, marker: str | None, settle_minutes: float) -> dict[str, Any]:
    state, reason = (
        ("gap", "it is in source.gaps") if day in data.source.gaps else _arrival(data, day, marker, settle_minutes)
    )
    say(f"{day} is {'not ready' if state == 'waiting' else 'ready' if state == 'ready' else 'skipped'}: {reason}.")
    return {"day": str(day), "state": state, "reason": reason, "scripts": str(Path(spark_jobs.__file__).parent)}


def _arrival(data: DataPipeline, day: date, marker: str | None, settle_minutes: float) -> tuple[str, str]:
    source, marker, built = data.source, marker or data.ready.marker, Store(data.store).has(day)
    if data.built_by:
        return ("ready", "it is in the store") if built else ("waiting", f"{data.built_by} has not built it")
    if marker and not source.by_folder:
        raise RecmillError("A marker is looked for in a day's folder, so source.path needs {dt}.")
    span = day_span(day, source.timezone)[1] / SECOND, time.time() - 60 * settle_minutes
    if span[0] > time.time() and not marker:
        return "waiting", f"it has not ended in {source.timezone}"
    if built and source.by_folder and not matching_files(str(source.path), "source.path", day):
        return "ready", "it is in the store"
    if missing := missing_inputs(data, [day], marker):
        return "waiting", "; ".join(missing[day])
    tables: dict[str, InputTableSpec] = {"source": source, **{f"outcomes.{k}": own for k, own in data.outcomes.items()}}
    for setting, spec in tables.items():
        if not (marker and spec.by_folder) and (reason := _unsettled(setting, spec, day, *span, settle_minutes)):
            return "waiting", reason
    if marker or source.by_folder:
        return "ready", f"it has its {marker}" if marker else "its files are there"
    return "ready", "it has ended" if source.read_by_spark else "the source has been written to since it ended"


def _unsettled(
    setting: str, spec: InputTableSpec, day: date, ends: float, settled: float, minutes: float
) -> str | None:
    """Without a marker, only times can tell that a table is whole."""
    if spec.read_by_spark:
        return None if ends <= settled else "it has only just ended"
    try:
        files = [file for file in list_files(str(spec.path), f"{setting}.path") if file.day in (day, None)]
    except NoFiles as absence:
        return str(absence).rstrip(".")
    if not files:  # an outcome's, which is a declared gap by now
        return "source.path has no files for it" if setting == "source" else None
    written = max(file.modified for file in files) / 1e9
    if not spec.by_folder:  # such a log is always being added to
        whole = (not written or written >= ends) and ends <= settled
        return None if whole else f"{'the source' if setting == 'source' else setting} does not reach past it"
    return f"it has not been still for {minutes:g} minutes" if max(written, ends) > settled and minutes else None


def check_quality(pipeline: Pipeline, days: Days) -> dict[str, Any]:
    """Of the newest day, unless days are given. Each verdict is kept, and a broken day holds training."""
    data, store = pipeline.data, Store(pipeline.data.store)
    manifests, verdicts, found = store.manifests(), VerdictLog.on(store, data), {}
    for day in _stored(manifests, days, data) if days else list(manifests)[-1:] or _stored({}, days, data):
        faults = check_day_quality(day, manifests, pipeline.quality, data, verdicts)
        own = verdicts.of(manifests[day]).get("person")
        state = own.finding if own else "gap" if day in data.source.gaps else "broken" if faults else "passed"
        found[str(day)] = {"state": state, "faults": faults}
        listed = "".join(f"\n  {fault}" for fault in faults)
        say(f"{day}: {state}.{listed}" + f"\nTraining holds before it. {describe_remedies(day)}" * (state == "broken"))
    return {"passed": all(own["state"] != "broken" for own in found.values()), "days": found}


def check_new_days(pipeline: Pipeline, built: list[str]) -> None:
    """The days that were just built and are yet to be learnt. Before there is a model, they are all history."""
    data, store = pipeline.data, Store(pipeline.data.store)
    days = list(map(date.fromisoformat, built))
    if newest := CheckpointRecords.of(store, data.name).newest():
        if days := [day for day in days if day > newest.map_day]:
            check_quality(pipeline, Days(days[0], days[-1]))
    elif days:  # training judges the others
        check_historical_days(days[-1:], store.manifests(), pipeline.quality, data, VerdictLog.on(store, data))


def accept(data: DataPipeline, days: Days) -> dict[str, Any]:
    if not (days.start and days.end):
        raise RecmillError("Name the days to accept, with --date or with --start and --end.")
    store = Store(data.store)
    manifests, verdicts = store.manifests(), VerdictLog(store, data.name, (), data.built_by)
    chosen = _stored(manifests, days, data)
    for day in chosen:
        verdicts.add(manifests[day], "person", "accepted")
    say(f"Accepted {describe_days(chosen)}: these rows will be trained on, whatever the gates find.")
    if any(own.withdrawn for day in chosen for own in manifests[day].past.values()):
        say("The next recmill fg gives their events back to the point-in-time features.")
    return {"days": list(map(str, chosen))}


def _stored(manifests: Collection[date], days: Days, data: DataPipeline) -> list[date]:
    found = [day for day in manifests if day in days]
    if not found and not (days.start == days.end and days.end in data.source.gaps):
        raise RecmillError(f"The store has nothing for {days}. Build it with recmill fg.")
    return found
