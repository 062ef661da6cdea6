"""`calendar` against Python's datetime."""

from datetime import datetime
from zoneinfo import ZoneInfo

from hypothesis import given
from hypothesis import strategies as st

from recmill import transform


@given(st.lists(st.integers(10**9, 2 * 10**9), min_size=1, max_size=5))
def test_every_part_counts_from_zero_in_the_given_time_zone(seconds):
    times = [datetime.fromtimestamp(second, ZoneInfo("Asia/Kolkata")) for second in seconds]
    parts = ("minute", "hour", "weekday", "weekend", "day", "week", "month", "quarter")
    features = {part: {"type": "calendar", "input": "t", "part": part, "timezone": "Asia/Kolkata"} for part in parts}
    assert [list(row.values()) for row in transform(features, {"t": seconds}).to_pylist()] == [
        [
            time.minute,
            time.hour,
            time.weekday(),
            time.weekday() > 4,
            time.day - 1,
            time.isocalendar().week - 1,
            time.month - 1,
            (time.month - 1) // 3,
        ]
        for time in times
    ]
