"""Event times, and the days that they fall on."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.digit_dates import refuse_digit_dates, with_leading_zero
from features.columns.ragged import to_mask
from features.columns.values import Column, as_text, clean_text
from features.runtime.errors import RecmillError

TIME_TYPE = pa.timestamp("us", "UTC")
EPOCH = date(1970, 1, 1)
SECOND = 1_000_000
HOUR = 3600 * SECOND
EARLIEST, LATEST = -2_208_988_800 * SECOND, 7_258_118_400 * SECOND  # 1900 and 2200
MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}

_COMPACT = r"^((?:19|20|21)\d\d)(0[1-9]|1[0-2])([0-3]\d)"
_ISO = r"^\d{4}-\d\d-\d\d(T\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)$"
# Each rewrites one unambiguous spelling towards ISO 8601.
_SPELLINGS = (
    (_COMPACT + "$", r"\1-\2-\3"),
    (_COMPACT + r"T?([0-2]\d)([0-5]\d)([0-5]\d)(Z?)$", r"\1-\2-\3T\4:\5:\6\7"),
    (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)($|[ T])", r"\1-0\2\3"),
    (r"^(\d{4}-\d\d-\d\d) +", r"\1T"),
    (r"T(\d):", r"T0\1:"),
    (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),
    (r" *(UTC|GMT)$", "Z"),
    (r" +([-+]\d\d(:?\d\d)?)$", r"\1"),
)
_FIX = "Times may be epoch numbers or ISO 8601. For another form set source.time_format, such as %d/%m/%Y %H:%M."


def parse_event_times(column: Column, zone: str, pattern: str | None = None) -> pa.Array:
    """UTC microseconds. A time without an offset is in `zone`."""
    array, kind = column.array, column.array.type
    if pa.types.is_date(kind):
        micros = _zoned(array.cast(pa.timestamp("us")), zone)
    elif pa.types.is_timestamp(kind):
        micros = _zoned(array.cast(pa.timestamp("us", kind.tz), safe=False), zone)
    elif pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_boolean(kind):
        column.wrong_type("times")
    elif pattern and "%" in pattern:
        micros = _by_pattern(column, pattern, zone)
    else:
        micros = _plain_epochs(column, pattern) or _mixed(column, zone, pattern)
    known = micros.drop_null().to_numpy()
    if (
        pattern is None
        and not pa.types.is_temporal(kind)
        and len(known)
        and (abs(known / SECOND - 45_000) < 10_000).all()
    ):
        fix = "Save them as dates; or, if they are epoch seconds, set source.time_format to s."
        column.refuse_rows(to_mask(micros.is_valid()), "look like a spreadsheet's day numbers", fix)
    outside = to_mask(pc.or_(pc.less(micros, EARLIEST), pc.greater_equal(micros, LATEST)))
    column.refuse_rows(outside, "are not times between 1900 and 2200", "If the unit is wrong, set source.time_format.")
    return micros.cast(TIME_TYPE)


def _zoned(stamps: pa.Array, zone: str) -> pa.Array:
    if stamps.type.tz is None and zone != "UTC":
        stamps = pc.assume_timezone(stamps, zone, ambiguous="earliest", nonexistent="latest")
    return stamps.cast(pa.int64())


def _plain_epochs(column: Column, unit: str | None) -> pa.Array | None:
    """The usual case, kept quick: whole numbers, none of which is like 20250301 or 20250301223000."""
    try:
        integers = column.array.cast(pa.int64())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    size = np.abs(integers.fill_null(0).to_numpy())
    if unit is None and (((size > 19e6) & (size < 22e6)) | ((size > 19e12) & (size < 22e12))).any():
        return None
    return _whole_epochs(column, integers, unit)


def _whole_epochs(column: Column, integers: pa.Array, unit: str | None) -> pa.Array:
    micros = _epochs(integers, unit)
    if unit is None:
        refuse_digit_dates(column, integers, micros.fill_null(0).to_numpy() // SECOND)
    return micros


def _epochs(numbers: pa.Array, unit: str | None) -> pa.Array:
    values = numbers.fill_null(0).to_numpy()
    size = np.abs(values.astype(np.float64))
    # Each unit's times from 1973 to 2200 have sizes of their own, so a value alone tells its unit.
    guess = np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)
    scale = np.full(len(values), MICROSECONDS_IN[unit]) if unit else guess
    micros = np.clip(np.round(values * scale), EARLIEST - 1, LATEST).astype(np.int64)
    if values.dtype == np.int64:
        micros = np.where(scale < 1, values // 1000, micros)
    return pa.array(micros, mask=to_mask(numbers.is_null()))


def _mixed(column: Column, zone: str, unit: str | None) -> pa.Array:
    text = pc.utf8_upper(clean_text(as_text(column.array)))
    text = pc.replace_substring_regex(text, r"^(\d{1,18})\.0*$", r"\1")
    eight_digits = to_mask(pc.match_substring_regex(text, r"^\d{8}$"))
    for spelling, iso in _SPELLINGS if unit is None else ():
        text = pc.replace_substring_regex(text, spelling, iso)

    def matching(pattern: str) -> pa.Array:
        return pc.if_else(pc.match_substring_regex(text, pattern), text, None)

    integers = matching(r"^-?\d{1,18}$|^[1-8]\d{18}$").cast(pa.int64())
    if (eight_digits & to_mask(integers.is_null())).any():  # or some would be dates, and the others seconds of 1970
        fix = "Set source.time_format to a pattern such as %y%m%d%H, or to s if they are all seconds."
        column.refuse_rows(
            eight_digits & to_mask(integers.is_valid()), "are not dates like 20250301, as others are", fix
        )
    micros = pc.coalesce(
        _whole_epochs(column, integers, unit),
        _epochs(matching(r"^-?\d+\.\d*$").cast(pa.float64()), unit),
        _zoned(_iso(matching(_ISO + "$"), pa.timestamp("us")), zone),
        _iso(matching(_ISO + _OFFSET), TIME_TYPE).cast(pa.int64()),
    )
    column.refuse_rows(to_mask(pc.and_(text.is_valid(), micros.is_null())), "are not times, or are ambiguous", _FIX)
    return micros


def _iso(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts, with nulls for what only looks like a time, such as 30 February. Halving finds them."""
    try:
        return text.cast(kind)
    except pa.ArrowInvalid:
        half = len(text) // 2
        return pa.concat_arrays([_iso(text[:half], kind), _iso(text[half:], kind)]) if half else pa.nulls(1, kind)


def _by_pattern(column: Column, pattern: str, zone: str) -> pa.Array:
    # Arrow's strptime reads 30 February as 2 March, so Python's parses each distinct text.
    text = as_text(column.array)
    distinct = pc.if_else(clean_text(text).is_valid(), text, None).dictionary_encode()

    def parse(value: str) -> datetime | None:
        try:
            moment = datetime.strptime(with_leading_zero(value.strip(), pattern), pattern)
        except ValueError:
            return None
        return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone))

    micros = pa.array(map(parse, distinct.dictionary.to_pylist()), TIME_TYPE).cast(pa.int64()).take(distinct.indices)
    bad = to_mask(pc.and_(distinct.is_valid(), micros.is_null()))
    column.refuse_rows(bad, f"do not match {pattern}", "Check source.time_format.")
    return micros


def day_numbers(times: pa.Array, zone: str) -> pa.Array:
    """The day of each time in `zone`, as days since 1970."""
    return pc.local_timestamp(times.cast(pa.timestamp("us", zone))).cast(pa.date32()).cast(pa.int32())


def day_from_number(number: int) -> date:
    return EPOCH + timedelta(int(number))


def to_datetime(micros: int) -> datetime:
    return datetime.fromtimestamp(micros // SECOND, UTC)


def day_to_number(day: date) -> int:
    return (day - EPOCH).days


def day_span(day: date, zone: str) -> tuple[int, int]:
    """The first microsecond of a day, and of the next."""
    start, stop = (datetime.combine(day + timedelta(n), time(), ZoneInfo(zone)).timestamp() for n in (0, 1))
    return int(start) * SECOND, int(stop) * SECOND


@dataclass(frozen=True)
class Days:
    """The days that a command was given. Both ends are inclusive, and either may be open."""

    start: date | None = None
    end: date | None = None

    @classmethod
    def parse(cls, day: str | None = None, start: str | None = None, end: str | None = None) -> "Days":
        if day is not None and (start or end):
            raise RecmillError("Give either --date, or --start and --end.")
        if day is not None:
            return cls(_date(day, "--date"), _date(day, "--date"))
        first, last = _date(start, "--start"), _date(end, "--end")
        if first and last and first > last:
            raise RecmillError(f"--start {first} is after --end {last}.")
        return cls(first, last)

    def __contains__(self, day: date) -> bool:
        return (self.start or day) <= day <= (self.end or day)

    def __bool__(self) -> bool:
        return bool(self.start or self.end)

    def __str__(self) -> str:
        if self.start and self.end:
            return str(self.start) if self.start == self.end else f"{self.start} to {self.end}"
        return f"{self.start} or later" if self.start else f"{self.end} or earlier" if self.end else "any day"


def _date(text: str | None, flag: str) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise RecmillError(f'{flag} "{text}" is not a date. Write it as YYYY-MM-DD.') from None


def describe_days(days: list[date]) -> str:
    """A few days in full; many by their number and ends."""
    return ", ".join(map(str, sorted(days))) if len(days) <= 3 else f"{len(days)} days from {min(days)} to {max(days)}"
