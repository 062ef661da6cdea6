"""The days that a source's rows fall on, for `check` and `init` to show. A misread time stands out there."""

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

MOST_FILES, MOST_BYTES = 100, 64 * 2**20
SAMPLED_SPLITS = 8
"""Of a source with more files or bytes, only this many splits are read, evenly spread."""
MOST_CHUNKS = 5
"""Of each split, as a compressed file has all its rows in one."""


@dataclass(frozen=True)
class DayRange:
    first: date
    last: date
    sampled: bool

    def __str__(self) -> str:
        rows = "The rows that were sampled" if self.sampled else "The rows"
        if self.first == self.last:
            return f"{rows} are all of {self.first}."
        return f"{rows} span {(self.last - self.first).days + 1:,} days, from {self.first} to {self.last}."

    def as_json(self) -> dict[str, str | bool]:
        return {"first": str(self.first), "last": str(self.last), "sampled": self.sampled}


def days_of_folders(files: Sequence[InputFile]) -> DayRange | None:
    days = [file.day for file in files if file.day]
    return DayRange(min(days), max(days), False) if days else None


def days_of_times(
    files: Sequence[InputFile], layout: FileLayout, header: Sequence[str], time: str, zone: str, pattern: str | None
) -> DayRange | None:
    """`header` has names to know a CSV file's header by. Rows and files that cannot be read are left out."""
    splits, days = split_files(files), list[int]()
    chosen = list(range(len(splits)))
    if len(files) > MOST_FILES or sum(file.size for file in files) > MOST_BYTES:
        chosen = sorted({round(n * (len(splits) - 1) / (SAMPLED_SPLITS - 1)) for n in range(SAMPLED_SPLITS)})
    sampled = len(chosen) < len(splits)
    for split in (splits[number] for number in chosen):
        try:
            chunks = FileReader(split.file, layout, header, tolerant=True).read(split, {time: "source.time"})
            for chunk in islice(chunks, MOST_CHUNKS):
                times = convert_or_null(
                    partial(parse_event_times, zone=zone, time_format=pattern), Column.of(chunk.table, time)
                )
                days += [day for day in pc.min_max(day_numbers(times, zone)).as_py().values() if day is not None]
            sampled |= next(chunks, None) is not None
        except RecmillError:
            sampled = True
    return DayRange(day_from_number(min(days)), day_from_number(max(days)), sampled) if days else None
