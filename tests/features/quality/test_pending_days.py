"""Which days are left for a later job."""

from datetime import date, timedelta

import pytest

from features.columns.days import Days
from features.quality.pending_days import pending_days, today

FIRST_DAY = date(2025, 3, 1)


def pending_day_numbers(row_counts, requested_days=None):
    """The pending days of a log with these counts of rows. Days are numbered from FIRST_DAY."""
    days = pending_days(
        {FIRST_DAY + timedelta(number): count for number, count in row_counts.items()}, requested_days or Days(), "UTC"
    )
    return [(day - FIRST_DAY).days for day in days]


WEEK = dict.fromkeys(range(7), 500)


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        (WEEK | {400: 1}, [400]),
        (WEEK | {9: 3}, [9]),
        (WEEK | dict.fromkeys(range(50, 400, 20), 1), list(range(50, 400, 20))),
        (dict.fromkeys(range(30), 5) | {400: 1}, [400]),
        (WEEK | {7: 3}, []),  # the log was cut short
        (WEEK | {60: 400}, []),  # the log goes on after a pause
        (WEEK | {60: 1, 90: 500}, []),  # the log has passed the stray row
        ({-900: 1} | WEEK, []),
        ({0: 1}, []),
        ({}, []),
    ],
)
def test_only_a_few_rows_after_the_end_of_the_log_wait(row_counts, expected):
    assert pending_day_numbers(row_counts) == expected


def test_days_that_are_asked_for_do_not_wait():
    assert pending_day_numbers(WEEK | {400: 1}, Days(end=FIRST_DAY + timedelta(400))) == []
    assert pending_day_numbers(WEEK | {400: 1}, Days(start=FIRST_DAY + timedelta(400))) == []


def test_a_day_ends_by_the_sources_clocks():
    early, late = "Pacific/Kiritimati", "Pacific/Pago_Pago"  # 25 hours apart
    day = today(late)
    assert pending_days({day: 9}, Days(), late) == [day]
    assert pending_days({day: 9}, Days(), early) == []
