"""Finds days that have rows but should not be built yet: they have not ended, or a wrong clock made them."""

from collections.abc import Mapping
from datetime import date, datetime
from itertools import pairwise
from statistics import median_high
from zoneinfo import ZoneInfo

from features.columns.days import Days


def today(zone: str) -> date:
    """Returns the current date in a time zone."""
    return datetime.now(ZoneInfo(zone)).date()


def has_not_ended(day: date, asked: Days, zone: str) -> bool:
    """Whether a day is today or later. It is False for a command that asks for such days by their dates."""
    return not asked.end and day >= today(zone) > (asked.start or date.min)


def stray_days(rows: Mapping[date, int]) -> list[date]:
    """Returns the last days, if they follow a gap and have few rows. As the newest, they would be the whole holdout."""
    days = sorted(day for day in rows if rows[day])
    if not days:
        return []
    usual_rows = median_high(rows[day] for day in days)
    total_rows = sum(rows.values())
    strays: list[date] = []
    tail_rows = 0
    largest_in_tail = 0
    for before, day in reversed(list(pairwise(days))):
        tail_rows += rows[day]
        largest_in_tail = max(largest_in_tail, rows[day])
        gap_days = (day - before).days - 1
        # Where days are small, or scattered strays pull the median down, their share of all rows decides.
        if (gap_days and largest_in_tail * 10 <= usual_rows) or (gap_days > 30 and tail_rows * 100 <= total_rows):
            strays = days[days.index(day) :]
    return strays


def pending_days(rows: Mapping[date, int], asked: Days, zone: str) -> list[date]:
    """Returns the days to leave for a later job, given each day's rows. A command with a last day leaves none."""
    if asked.end:
        return []
    unended = [day for day in rows if has_not_ended(day, asked, zone)]
    strays = stray_days({day: count for day, count in rows.items() if day in asked and day not in unended})
    return sorted([*strays, *unended])
