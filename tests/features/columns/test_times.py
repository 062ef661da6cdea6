"""Times in every usual form are parsed to the same instant, and days follow the time zone."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from features.columns.column import Column
from features.columns.days import Days, day_from_number, day_numbers, day_span
from features.columns.times import HOUR, parse_event_times
from features.runtime.errors import RecmillError

MOMENT = datetime(2025, 3, 1, 22, 30, tzinfo=UTC)
SECONDS = int(MOMENT.timestamp())


def parse_times(values, zone="UTC", pattern=None):
    return parse_event_times(Column("ts", pa.array(values)), zone, pattern).to_pylist()


@pytest.mark.parametrize(
    "value",
    [
        *(form(SECONDS * scale) for scale in (1, 10**3, 10**6, 10**9) for form in (int, str)),
        float(SECONDS),
        f"{SECONDS}.0",
        f" {SECONDS} ",
        MOMENT,
        datetime(2025, 3, 2, 6, 30),
        "2025-03-01T22:30:00Z",
        "2025-03-01 22:30:00 UTC",
        "2025-03-01T17:30:00.000000000-05:00",
        "2025-03-01 23:30:00 +0100",
        "2025-03-02 06:30",
        "2025/3/2 6:30:00",
        "20250302063000",
        20250302063000,
    ],
    ids=repr,
)
def test_every_form_gives_the_same_moment(value):
    assert parse_times([value, None], "Asia/Shanghai") == [MOMENT, None]


def test_dates_mixed_forms_and_stated_patterns_are_parsed():
    midnight = datetime(2025, 3, 1, tzinfo=UTC)
    assert parse_times(["20250301", "2025-03-01", str(SECONDS), "", "NA"]) == [midnight, midnight, MOMENT, None, None]
    assert parse_times([20250301]) == parse_times([date(2025, 3, 1)]) == [midnight]
    assert parse_times([20250301], pattern="s")[0].year == 1970
    assert parse_times(["01/03/2025 23:30", ""], "Europe/Paris", "%d/%m/%Y %H:%M") == [MOMENT, None]


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ("03/04/2026", None),
        ("2025-02-30", None),
        ("soon", None),
        ("45717.25", None),
        ("30/02/2025", "%d/%m/%Y"),
        (str(SECONDS * 1000), "s"),
    ],
)
def test_a_bad_or_ambiguous_time_names_the_setting(value, pattern):
    with pytest.raises(RecmillError, match=f'column ts: 1 of 2 .*"{value}", row 2.*source.time_format'):
        parse_times([None, value], pattern=pattern)


def test_days_follow_the_time_zone():
    times = pa.array([MOMENT])
    assert [day_from_number(day_numbers(times, zone)[0].as_py()).day for zone in ("UTC", "Asia/Shanghai")] == [1, 2]
    start, stop = day_span(date(2025, 3, 30), "Europe/Paris")
    assert stop - start == 23 * HOUR


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"day": "2025-3-1"}, "YYYY-MM-DD"),
        ({"day": ""}, "YYYY-MM-DD"),
        ({"day": "2025-03-01", "end": "2025-03-02"}, "either"),
        ({"start": "2025-03-02", "end": "2025-03-01"}, "after"),
    ],
)
def test_a_bad_choice_of_days_is_refused(options, message):
    with pytest.raises(RecmillError, match=message):
        Days.parse(**options)
