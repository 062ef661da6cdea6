"""Whether all of a day's tables have arrived."""

from collections.abc import Collection, Mapping
from datetime import date

from features.config.arrival import Arrivals
from features.config.pipeline import DataPipeline
from features.config.source import InputTableSpec
from features.io.file_listing import matching_files
from features.runtime.errors import RecmillError


def missing_inputs(pipeline: DataPipeline, days: Collection[date], marker: str | None = None) -> dict[date, list[str]]:
    """For each day that lacks any: an hour, a day of outcomes, or a marker. Only tables with {dt} can tell."""
    source, marker, gaps = pipeline.source, marker or pipeline.ready.marker, pipeline.ready.gaps
    found: dict[date, list[str]] = {day: [] for day in sorted(days)}
    tables: dict[str, InputTableSpec] = {"source": source} if marker or source.by_hour else {}
    tables |= {f"outcomes.{name}": own for name, own in pipeline.outcomes.items()}
    for setting, spec in tables.items():
        if spec.by_folder and days:
            arrivals = Arrivals(setting, spec, marker, days)
            for day, missing in found.items():
                missing += arrivals.missing(day, source.timezone, gaps)
    for number, join in enumerate(source.joins if marker and days else ()):
        if join.by_folder:  # the snapshot that a day would be joined with
            setting = f"source.joins.{number}"
            taken = {file.day for file in matching_files(str(join.path), f"{setting}.path") if file.day}
            arrivals = Arrivals(setting, join, marker, taken)
            for day, missing in found.items():
                if (join.since or day) <= day and (used := max((own for own in taken if own < day), default=None)):
                    missing += arrivals.missing(used, source.timezone, ())
    return {day: missing for day, missing in found.items() if missing}


def describe_missing(missing: Mapping[date, list[str]]) -> str:
    more = (
        f" Nor are {len(missing) - 1} later days."
        if len(missing) > 2
        else f" Nor is {max(missing)}." * (len(missing) - 1)
    )
    return f"{min(missing)} is not ready: {'; '.join(missing[min(missing)])}.{more}"


def not_ready_error(missing: Mapping[date, list[str]]) -> RecmillError:
    fix = "Nothing was written. If there will never be any, list those hours or days in ready.gaps."
    return RecmillError(f"{describe_missing(missing)} {fix}")
