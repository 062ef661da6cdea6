"""Chooses a drafted pipeline's `source.timezone` from the UTC offsets that its event times are written with."""

from contextlib import suppress
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

_OFFSET_AFTER_TIME = r"\d:\d\d(?:[.,]\d+)? *(?P<offset>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?) *$"
_ZONES_OF_PART_HOURS = {
    "+03:30": "Asia/Tehran",
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
}
"""The time zone database has `Etc/GMT` names only for whole hours. These zones have no daylight saving time."""
_NAME_YOURS = "If your days begin in another zone, name it, such as America/New_York"


class DraftZone(NamedTuple):
    """A time zone's name, and why it was chosen."""

    name: str
    reason: str


def choose_time_zone(times: pa.Array) -> DraftZone:
    """Returns the zone of a column of text or timestamps if it states exactly one, and otherwise UTC."""
    if pa.types.is_timestamp(times.type) and times.type.tz:
        with suppress(KeyError, ValueError, OSError):
            return DraftZone(ZoneInfo(times.type.tz).key, f"the column is stored in that zone. {_NAME_YOURS}")
        times = pa.array([f"0:00{times.type.tz}"])  # the type states an offset, and not a name
    offsets = _distinct_offsets(times)
    if not offsets:
        return DraftZone("UTC", f"the times state no offset. {_NAME_YOURS}")
    if offsets == ["+00:00"]:
        return DraftZone("UTC", f"the times are written in UTC. {_NAME_YOURS}")
    if len(offsets) > 1:
        return DraftZone("UTC", f"the times have several offsets, such as {offsets[0]} and {offsets[1]}. {_NAME_YOURS}")
    (offset,) = offsets
    hours = int(offset[:3])
    if offset in _ZONES_OF_PART_HOURS:
        return DraftZone(_ZONES_OF_PART_HOURS[offset], f"the times end in {offset}")
    if offset.endswith(":00") and -12 <= hours <= 14:
        return DraftZone(
            f"Etc/GMT{-hours:+d}",
            f"the times end in {offset} (Etc names reverse the sign). If your clocks change in summer, name your "
            "zone instead, such as America/New_York",
        )
    return DraftZone("UTC", f"no zone is known to have the times' offset, {offset}, all year. {_NAME_YOURS}")


def _distinct_offsets(times: pa.Array) -> list[str]:
    """Returns the offsets that follow times of day in a column of text, each written like -05:00."""
    if times.type != pa.string():
        return []
    matches = pc.extract_regex(pc.utf8_upper(times), _OFFSET_AFTER_TIME).drop_null()
    offsets = set()
    for text in pc.unique(pc.struct_field(matches, "offset")).to_pylist():
        digits = text[1:].replace(":", "").ljust(4, "0")
        is_utc = text.isalpha() or digits == "0000"
        offsets.add("+00:00" if is_utc else f"{text[0]}{digits[:2]}:{digits[2:]}")
    return sorted(offsets)
