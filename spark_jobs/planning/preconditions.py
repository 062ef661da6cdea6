"""What makes a job refuse to start: a day without files, or a pipeline that has changed under its store."""

from collections.abc import Collection
from datetime import date, timedelta

from features.columns.days import Days, describe_days
from features.config.pipeline import DataPipeline
from features.io.splits import InputFile
from features.runtime.errors import RecmillError
from spark_jobs.planning.passes import days_between
from spark_jobs.planning.request import ManifestsByDay


def require_every_day(pipeline: DataPipeline, days: Days, files: list[InputFile], stored: Collection[date]) -> None:
    """Raises if a requested day, or a day before a new one, has no {dt} folder and is neither stored nor a gap."""
    folder_days = {file.day for file in files if file.day}
    if not folder_days:
        return
    explanation = (
        f"source.path has {min(folder_days)} to {max(folder_days)}. Nothing was written. "
        "If there will never be any, list those days in source.gaps."
    )
    known = {*folder_days, *stored, *pipeline.source.gaps}
    known_in_range = [day for day in known if day in days]
    if not known_in_range:
        raise RecmillError(f"No rows for {days}: {explanation}")

    new_days = [day for day in folder_days.difference(stored, pipeline.source.gaps) if day in days]
    if days.start and days.end:
        first = days.start
        last = days.end
    elif days or new_days:  # one end alone is only a bound, and may lie beyond the source's days
        if new_days:
            first_new = min(new_days)
            first = max((day for day in stored if day < first_new), default=first_new)
        else:
            first = max(known_in_range)
        last = max((day for day in folder_days.union(stored) if day in days), default=first)
        if days.start:
            first = min(known_in_range)
    else:
        return
    if absent := [day for day in days_between(first, last) if day not in known]:
        raise RecmillError(f"No files for {describe_days(absent)}: {explanation}")


def require_unchanged(pipeline: DataPipeline, days: Days, stored: ManifestsByDay) -> None:
    """Raises if the newest stored day, or a requested one, was built from a different pipeline."""
    definitions = pipeline.data_spec()
    named = [day for day, manifest in stored.items() if days and day in days and manifest.expired_rows is None]
    for day in [*named, *list(stored)[-1:]]:
        if changes := stored[day].changed_keys(definitions):
            message = (
                f"The pipeline has changed since {day} was built: {', '.join(changes)}.\n"
                "Add --rebuild to build its days again (and --restart, to train anew). Or use another store."
            )
            added = pipeline.features.keys() - stored[day].spec["features"].keys()
            if any(f"features.{name}" in changes for name in added):
                message += f" Or let a new feature begin with `since: {max(stored) + timedelta(1)}`."
            raise RecmillError(message)
