"""The range of days that a source covers, which `check` and `init` print so that a misread time stands out."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import islice

import pyarrow.compute as pc

from features.columns.column import Column, convert_or_null
from features.columns.days import day_from_number, day_numbers
from features.columns.times import parse_event_times
from features.config.source import FileLayout
from features.io.reader import FileReader
from features.io.splits import InputFile, split_files
from features.runtime.errors import RecmillError

MAX_FILES = 100
MAX_BYTES = 64 * 2**20
SAMPLED_SPLITS = 8
"""Of a source with more files or bytes, only this many splits are read, evenly spread."""
MAX_CHUNKS = 5
"""How many chunks of a split are read. A compressed file is one split, however large."""


@dataclass(frozen=True)
class DayRange:
    """The first and last day. With `sampled`, not all rows were read."""

    first: date
    last: date
    sampled: bool

    def __str__(self) -> str:
        rows = "The rows that were sampled" if self.sampled else "The rows"
        if self.first == self.last:
            return f"{rows} are all from {self.first}."
        return f"{rows} span {(self.last - self.first).days + 1:,} days, from {self.first} to {self.last}."

    def as_json(self) -> dict[str, str | bool]:
        """The form that commands print with --json."""
        return {"first": str(self.first), "last": str(self.last), "sampled": self.sampled}


def days_of_folders(files: Sequence[InputFile]) -> DayRange | None:
    """The range of the days in the files' paths, or None if they have none."""
    days = [file.day for file in files if file.day]
    return DayRange(min(days), max(days), sampled=False) if days else None


def days_of_times(
    files: Sequence[InputFile],
    layout: FileLayout,
    header: Sequence[str],
    time_column: str,
    zone: str,
    time_format: str | None,
) -> DayRange | None:
    """Returns the range of days in `time_column`. Rows and files that cannot be read are left out.

    `header` has column names by which a CSV file's header line is recognised.
    """
    splits = split_files(files)
    days: list[int] = []
    split_indices = list(range(len(splits)))
    if len(files) > MAX_FILES or sum(file.size for file in files) > MAX_BYTES:
        split_indices = sorted({round(n * (len(splits) - 1) / (SAMPLED_SPLITS - 1)) for n in range(SAMPLED_SPLITS)})
    sampled = len(split_indices) < len(splits)
    for split in (splits[number] for number in split_indices):
        try:
            chunks = FileReader(split.file, layout, header, tolerant=True).read(split, {time_column: "source.time"})
            for chunk in islice(chunks, MAX_CHUNKS):
                times = convert_or_null(
                    partial(parse_event_times, zone=zone, time_format=time_format), Column.of(chunk.table, time_column)
                )
                days += [day for day in pc.min_max(day_numbers(times, zone)).as_py().values() if day is not None]
            sampled |= next(chunks, None) is not None
        except RecmillError:
            sampled = True
    return DayRange(day_from_number(min(days)), day_from_number(max(days)), sampled) if days else None
