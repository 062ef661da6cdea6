"""Calendar days: the day of an event time, day numbers (days since 1970), and ranges of days."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.times import SECOND
from features.runtime.errors import RecmillError

EPOCH = date(1970, 1, 1)


def day_numbers(times: pa.Array, zone: str) -> pa.Array:
    """The day of each time in `zone`, as int32 days since 1970."""
    return pc.local_timestamp(times.cast(pa.timestamp("us", zone))).cast(pa.date32()).cast(pa.int32())


def day_from_number(number: int) -> date:
    """The day that is `number` days after 1970-01-01."""
    return EPOCH + timedelta(int(number))


def day_to_number(day: date) -> int:
    """The number of days from 1970-01-01 to `day`."""
    return (day - EPOCH).days


def day_span(day: date, zone: str) -> tuple[int, int]:
    """Returns the times, in microseconds since 1970, at which the day and the next day begin in `zone`."""
    start, stop = (datetime.combine(day + timedelta(n), time(), ZoneInfo(zone)).timestamp() for n in (0, 1))
    return int(start) * SECOND, int(stop) * SECOND


@dataclass(frozen=True)
class Days:
    """The range of days that a command was given. Both ends are inclusive, and either may be open."""

    start: date | None = None
    end: date | None = None

    @classmethod
    def parse(cls, day: str | None = None, start: str | None = None, end: str | None = None) -> "Days":
        """Builds the range from the options --date, --start and --end."""
        if day is not None:
            if start or end:
                raise RecmillError("Give either --date, or --start and --end.")
            only_day = _parse_date_option(day, "--date")
            return cls(only_day, only_day)
        first = _parse_date_option(start, "--start")
        last = _parse_date_option(end, "--end")
        if first and last and first > last:
            raise RecmillError(f"--start {first} is after --end {last}.")
        return cls(first, last)

    def __contains__(self, day: date) -> bool:
        return (self.start or day) <= day <= (self.end or day)

    def __bool__(self) -> bool:
        """Whether the range has a start or an end, and so excludes some days."""
        return bool(self.start or self.end)

    def __str__(self) -> str:
        if self.start and self.end:
            return str(self.start) if self.start == self.end else f"{self.start} to {self.end}"
        if self.start:
            return f"{self.start} or later"
        return f"{self.end} or earlier" if self.end else "any day"


def _parse_date_option(text: str | None, option: str) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise RecmillError(f'{option} "{text}" is not a date. Write it as YYYY-MM-DD.') from None


def expand_day_ranges(entries: Iterable[Any]) -> list[date]:
    """Returns every day of entries such as 2025-03-01 and 2025-03-01..2025-03-07. A bad entry raises ValueError."""
    days = list[date]()
    for entry in entries:
        try:
            ends = [date.fromisoformat(end.strip()) for end in str(entry).split("..", 1)]
        except ValueError:
            fix = "Write 2025-03-01, or 2025-03-01..2025-03-07."
            raise ValueError(f'"{entry}" is not a day or a range. {fix}') from None
        if ends[-1] < ends[0]:
            raise ValueError(f'"{entry}" ends before it begins.')
        days += [ends[0] + timedelta(n) for n in range((ends[-1] - ends[0]).days + 1)]
    return days


def describe_days(days: list[date]) -> str:
    """Words days for a message: up to three are listed, and more are given by their count, first and last."""
    return ", ".join(map(str, sorted(days))) if len(days) <= 3 else f"{len(days)} days from {min(days)} to {max(days)}"
