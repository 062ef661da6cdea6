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


def has_not_ended(day: date, requested: Days, zone: str) -> bool:
    """Whether a day is today or later. It is False if `requested` has an end, or starts today or later."""
    return not requested.end and day >= today(zone) > (requested.start or date.min)


def stray_days(row_counts: Mapping[date, int]) -> list[date]:
    """Returns the newest days if they follow a gap and have few rows, as happens when a client's clock is wrong.

    Being the newest, such days would make up the whole holdout.
    """
    days = sorted(day for day in row_counts if row_counts[day])
    if not days:
        return []
    usual_rows = median_high(row_counts[day] for day in days)
    total_rows = sum(row_counts.values())
    strays: list[date] = []
    tail_rows = 0
    largest_in_tail = 0
    for before, day in reversed(list(pairwise(days))):
        tail_rows += row_counts[day]
        largest_in_tail = max(largest_in_tail, row_counts[day])
        gap_days = (day - before).days - 1
        # Where days are small, or scattered strays pull the median down, their share of all rows decides.
        if (gap_days and largest_in_tail * 10 <= usual_rows) or (gap_days > 30 and tail_rows * 100 <= total_rows):
            strays = days[days.index(day) :]
    return strays


def pending_days(row_counts: Mapping[date, int], requested: Days, zone: str) -> list[date]:
    """Returns the days to leave for a later job. No day is left if `requested` has an explicit end."""
    if requested.end:
        return []
    unended = [day for day in row_counts if has_not_ended(day, requested, zone)]
    strays = stray_days({day: count for day, count in row_counts.items() if day in requested and day not in unended})
    return sorted([*strays, *unended])
