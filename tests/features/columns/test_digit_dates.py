"""A date in digits is never taken for an epoch number, and real epochs still need no setting."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from features.columns.column import Column
from features.columns.times import parse_event_times
from features.runtime.errors import RecmillError


def parse_times(values, pattern=None):
    return parse_event_times(Column("ts", pa.array(values)), "UTC", pattern).to_pylist()


@pytest.mark.parametrize("form", [str, int, float], ids=lambda form: form.__name__)
@pytest.mark.parametrize(
    ("digits", "pattern", "moment"),
    [
        ("14102100", "%y%m%d%H", (2014, 10, 21)),
        ("2049030101", "%Y%m%d%H", (2049, 3, 1, 1)),
        ("202503010100", "%Y%m%d%H%M", (2025, 3, 1, 1)),
        ("01032025", "%d%m%Y", (2025, 3, 1)),
        ("03152025", "%m%d%Y", (2025, 3, 15)),
        ("250301", "%y%m%d", (2025, 3, 1)),
        ("250301013000", "%y%m%d%H%M%S", (2025, 3, 1, 1, 30)),
    ],
)
def test_a_digit_date_is_refused_with_the_time_format_that_reads_it(digits, pattern, moment, form):
    with pytest.raises(RecmillError, match=f'could be dates.*row 2.*source.time_format to .*"{re.escape(pattern)}"'):
        parse_times([None, form(digits)])
    assert parse_times([form(digits)], pattern) == [datetime(*moment, tzinfo=UTC)]


def test_one_digit_date_among_other_times_is_refused():
    for other in ("1740787200", "2025-03-01T10:00", "20250301"):
        with pytest.raises(RecmillError, match='1 of 3 .*"14102100", row 3.*time_format'):
            parse_times([other, other, "14102100"])


def test_many_digit_dates_are_refused_though_each_is_a_plausible_epoch():
    minutes = [datetime(2014, 10, 21) + timedelta(minutes=7 * n) for n in range(100)]
    with pytest.raises(RecmillError, match="%y%m%d%H%M"):
        parse_times([f"{minute:%y%m%d%H%M}" for minute in minutes])


def test_epochs_need_no_setting():
    rng = np.random.default_rng(0)
    columns = [
        [1410210000],  # which is also 2014-10-21 00:00
        range(1410210000, 1410210060),
        range(1410210000, 1410220000),
        range(500),
        rng.integers(10_000_000, size=500),  # seconds since a log began
        rng.integers(10**8, 6 * 10**8, size=500),
    ]
    for seconds in ([int(second) for second in column] for column in columns):
        assert parse_times(seconds) == [datetime.fromtimestamp(second, UTC) for second in seconds]
    assert parse_times([978301010100]) == [datetime.fromtimestamp(978301010.1, UTC)]
    assert parse_times([14102100], "s") == [datetime.fromtimestamp(14102100, UTC)]
