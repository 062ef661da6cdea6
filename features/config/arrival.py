"""The `ready:` section, and what a day's raw data still lacks."""

import posixpath
import re
from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from features.columns.days import day_span
from features.columns.times import SECOND
from features.config.source import InputTableSpec
from features.io.file_listing import matching_files
from features.io.locations import Location
from features.io.splits import InputFile
from features.runtime.sections import Names, Section


class ReadySpec(Section):
    marker: str | None = Field(None, pattern=r"^[^/]+$")
    gaps: Names = Field([])
    """Hours, or days, for which a table has nothing and never will."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_marker(cls, given: Any) -> Any:
        return {"marker": given} if isinstance(given, str) else given

    @field_validator("gaps")
    @classmethod
    def _hours_or_days(cls, gaps: list[str]) -> list[str]:
        for gap in (gap for gap in gaps if not re.fullmatch(r"\d{4}-\d\d-\d\d(T([01]\d|2[0-3]))?", gap)):
            raise ValueError(f'"{gap}" is not an hour or a day. Write 2025-03-01T04, or 2025-03-01.')
        return gaps


def clock_hours(day: date, zone: str) -> list[int]:
    """As its clocks show them, so one fewer when they go forward."""
    start, stop = (own // SECOND for own in day_span(day, zone))
    return sorted({datetime.fromtimestamp(at, UTC).astimezone(ZoneInfo(zone)).hour for at in range(start, stop, 1800)})


class Arrivals:
    """What one table with {dt} has of some days."""

    def __init__(self, setting: str, spec: InputTableSpec, marker: str | None, days: Collection[date]) -> None:
        self.setting, self.spec, self.marker = setting, spec, marker
        only, pattern = next(iter(days)) if len(days) == 1 else None, Location.of(str(spec.path))
        folder = pattern
        while not re.search(r"\{(dt|hour)\}", folder.name):
            folder = folder.parent
        self.files, self.marked = dict[object, list[InputFile]](), dict[object, list[str]]()
        for file in matching_files(pattern, f"{setting}.path", only):
            if not (marker and _is_marker(file, marker)):
                self.files.setdefault((file.day, file.hour), []).append(file)
        for file in matching_files(folder / marker, f"{setting}.path", only) if marker else ():
            self.marked.setdefault((file.day, file.hour), []).append(posixpath.dirname(file.location.path))

    def missing(self, day: date, zone: str, gaps: Collection[str]) -> Iterator[str]:
        """A folder that has only the marker is whole, and has no events."""
        hours: list[int | None] = [*clock_hours(day, zone)] if self.spec.by_hour else [None]
        absent, unmarked = list[int | None](), list[int | None]()
        for hour in hours if str(day) not in gaps else ():
            files, folders = (
                self.files.get((day, hour), []),
                tuple(f"{own}/" for own in self.marked.get((day, hour), [])),
            )
            if not (files or folders):
                absent += [hour] * (f"{day}T{hour or 0:02d}" not in gaps or hour is None)
            elif self.marker:
                others = {own.location.parent.path: own for own in files if not own.location.path.startswith(folders)}
                unmarked += [hour] * (not all(map(self._has_marker_beside, others.values())))
        for found, what in ((absent, "files"), (unmarked, self.marker)):
            if found:
                listed = ", ".join(f"{hour:02d}" for hour in found if hour is not None)
                which = f"hour{'s' * (len(found) > 1)} {listed} of " * bool(listed and len(found) < len(hours))
                yield f"{self.setting} has no {what} for {which}{day}"

    def _has_marker_beside(self, file: InputFile) -> bool:
        found = matching_files(file.location.parent / str(self.marker), f"{self.setting}.path")
        return any(own.day in (None, file.day) and own.hour in (None, file.hour) for own in found)


def _is_marker(file: InputFile, marker: str) -> bool:
    return file.location.name == marker
