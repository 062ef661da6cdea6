"""A draft's time zone follows the offset of the event times."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from recmill.drafting.time_zone import choose_time_zone


@pytest.mark.parametrize(
    ("ending", "hours"),
    [("-05:00", -5), (".25+0800", 8), (" +01", 1), ("+05:30", 5.5), ("+05:45", 5.75), ("+09:30", 9.5), ("Z", 0)],
)
def test_the_zone_has_the_offset_of_the_times_all_year(ending, hours):
    zone = ZoneInfo(choose_time_zone(pa.array([f"2025-03-01T10:00:00{ending}", None])).name)
    assert {zone.utcoffset(datetime(2025, month, 1)) for month in (1, 7)} == {timedelta(hours=hours)}


@pytest.mark.parametrize(
    ("times", "name", "reason"),
    [
        (pa.array(["2025-03-01"]), "UTC", "no offset"),
        (pa.array([1_740_787_200]), "UTC", "no offset"),
        (pa.array(["2025-03-01 10:00-05:00", "2025-04-01 10:00-04:00"]), "UTC", "several offsets"),
        (pa.array(["2025-03-01 10:00-03:30"]), "UTC", "-03:30"),
        (pa.array([0], pa.timestamp("s", "Europe/Berlin")), "Europe/Berlin", "stored in that zone"),
        (pa.array([0], pa.timestamp("s", "+02:00")), "Etc/GMT-2", "+02:00"),
    ],
)
def test_the_choice_comes_with_its_reason(times, name, reason):
    zone = choose_time_zone(times)
    assert zone.name == name and reason in zone.reason
