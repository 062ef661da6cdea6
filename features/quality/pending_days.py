"""Days that have rows, but whose time has not come: they have not ended, or a wrong clock made them."""

from collections.abc import Mapping
from datetime import date, datetime
from itertools import pairwise
from statistics import median_high
from zoneinfo import ZoneInfo

from features.columns.days import Days


def today(zone: str) -> date:
    return datetime.now(ZoneInfo(zone)).date()


def has_not_ended(day: date, asked: Days, zone: str) -> bool:
    """A day that a command asks for by its date counts as it is."""
    return not asked.end and day >= today(zone) > (asked.start or date.min)


def stray_days(rows: Mapping[date, int]) -> list[date]:
    """The last days, if they follow a gap and have a few rows each. As the newest, they would be the whole holdout."""
    days = sorted(day for day in rows if rows[day])
    usual, total = median_high(rows[day] for day in days) if days else 0, sum(rows.values())
    strays, tail_rows, most_rows = list[date](), 0, 0
    for before, day in reversed(list(pairwise(days))):
        tail_rows, most_rows, gap = tail_rows + rows[day], max(most_rows, rows[day]), (day - before).days - 1
        # Where days are small, or scattered strays pull the median down, their share of all rows tells.
        if (gap and most_rows * 10 <= usual) or (gap > 30 and tail_rows * 100 <= total):
            strays = days[days.index(day) :]
    return strays


def pending_days(rows: Mapping[date, int], asked: Days, zone: str) -> list[date]:
    """Those to leave for a later job. A command that names its last day leaves none."""
    if asked.end:
        return []
    unended = [day for day in rows if has_not_ended(day, asked, zone)]
    strays = stray_days({day: count for day, count in rows.items() if day in asked and day not in unended})
    return sorted([*strays, *unended])
