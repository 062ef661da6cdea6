"""Whether a day's raw data has all arrived, judged by its files and by the `ready:` section."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

from features.columns.days import day_span
from features.columns.times import SECOND
from features.config.pipeline import DataPipeline
from features.config.source import InputTableSpec
from features.io.file_listing import matching_files
from features.io.locations import Location
from features.io.splits import InputFile
from features.runtime.errors import RecmillError

DayAndHour = tuple[date | None, int | None]
"""The hour is None for a table whose path has no {hour}."""


def missing_inputs(pipeline: DataPipeline, days: Collection[date], marker: str | None = None) -> dict[date, list[str]]:
    """Returns what each incomplete day lacks: an hour, its outcomes, or a marker file.

    Only tables whose path has {dt} can be checked.
    """
    if not days:
        return {}
    source = pipeline.source
    marker = marker or pipeline.ready.marker
    missing: dict[date, list[str]] = {day: [] for day in sorted(days)}
    tables: dict[str, InputTableSpec] = {"source": source} if marker or source.by_hour else {}
    tables |= {f"outcomes.{name}": outcome for name, outcome in pipeline.outcomes.items()}
    for setting, spec in tables.items():
        if spec.by_folder:
            arrived = _ArrivedFiles(setting, spec, marker, days)
            for day in missing:
                missing[day] += arrived.missing(day, source.timezone, pipeline.ready.gaps)
    for number, join in enumerate(source.joins):
        if not (marker and join.by_folder):
            continue
        setting = f"source.joins.{number}"
        snapshots = {file.day for file in matching_files(str(join.path), f"{setting}.path") if file.day}
        arrived = _ArrivedFiles(setting, join, marker, snapshots)
        for day in missing:
            joined_snapshot = max((snapshot for snapshot in snapshots if snapshot < day), default=None)
            if joined_snapshot and (not join.since or join.since <= day):
                missing[day] += arrived.missing(joined_snapshot, source.timezone, ())
    return {day: reasons for day, reasons in missing.items() if reasons}


def describe_missing(missing: Mapping[date, list[str]]) -> str:
    """Returns a message about the result of `missing_inputs`, with the details of its first day."""
    first, *later = sorted(missing)
    message = f"{first} is not ready: {'; '.join(missing[first])}."
    if len(later) > 1:
        return f"{message} Nor are {len(later)} later days."
    return f"{message} Nor is {later[0]}." if later else message


def not_ready_error(missing: Mapping[date, list[str]]) -> RecmillError:
    """Returns the error of a job that was asked for days which are not ready."""
    fix = "Nothing was written. If there will never be any, list those hours or days in ready.gaps."
    return RecmillError(f"{describe_missing(missing)} {fix}")


def clock_hours(day: date, zone: str) -> list[int]:
    """Returns the hours that the zone's clocks show on a day: one fewer when they go forward."""
    start, stop = day_span(day, zone)
    half_hours = range(start // SECOND, stop // SECOND, 1800)
    return sorted({datetime.fromtimestamp(time, UTC).astimezone(ZoneInfo(zone)).hour for time in half_hours})


class _ArrivedFiles:
    """A listing of the data files and markers of one table whose path has {dt}. `setting` is its pipeline key."""

    def __init__(self, setting: str, spec: InputTableSpec, marker: str | None, days: Collection[date]) -> None:
        self.setting = setting
        self.spec = spec
        self.marker = marker
        self.files = defaultdict[DayAndHour, list[InputFile]](list)
        self.marked_folders = defaultdict[DayAndHour, list[str]](list)
        only_day = next(iter(days)) if len(days) == 1 else None
        pattern = Location.of(str(spec.path))
        for file in matching_files(pattern, f"{setting}.path", only_day):
            if file.location.name != marker:
                self.files[file.day, file.hour].append(file)
        if marker:
            folder = pattern
            while not re.search(r"\{(dt|hour)\}", folder.name):
                folder = folder.parent
            for file in matching_files(folder / marker, f"{setting}.path", only_day):
                self.marked_folders[file.day, file.hour].append(f"{posixpath.dirname(file.location.path)}/")

    def missing(self, day: date, zone: str, gaps: Collection[str]) -> list[str]:
        """Describes what the day lacks. A folder that has only the marker is complete, and has no events."""
        if str(day) in gaps:
            return []
        hours: Sequence[int | None] = clock_hours(day, zone) if self.spec.by_hour else [None]
        without_files = []
        without_marker = []
        for hour in hours:
            if self.files[day, hour] or self.marked_folders[day, hour]:
                if self.marker and not self._is_marked(day, hour):
                    without_marker.append(hour)
            elif hour is None or f"{day}T{hour:02d}" not in gaps:
                without_files.append(hour)
        return [
            f"{self.setting} has no {what} for {_describe_hours(day, lacking, hours)}"
            for what, lacking in (("files", without_files), (self.marker, without_marker))
            if lacking
        ]

    def _is_marked(self, day: date, hour: int | None) -> bool:
        """Whether each file is under a marked folder of its day or hour, or has a marker beside it."""
        marked = tuple(self.marked_folders[day, hour])
        files = [file for file in self.files[day, hour] if not file.location.path.startswith(marked)]
        one_per_folder = {file.location.parent.path: file for file in files}
        return all(map(self._has_marker_beside, one_per_folder.values()))

    def _has_marker_beside(self, file: InputFile) -> bool:
        markers = matching_files(file.location.parent / str(self.marker), f"{self.setting}.path")
        return any(marker.day in (None, file.day) and marker.hour in (None, file.hour) for marker in markers)


def _describe_hours(day: date, hours: Sequence[int | None], all_hours: Sequence[int | None]) -> str:
    if len(hours) == len(all_hours):
        return str(day)
    noun = "hours" if len(hours) > 1 else "hour"
    return f"{noun} {', '.join(f'{hour:02d}' for hour in hours)} of {day}"
