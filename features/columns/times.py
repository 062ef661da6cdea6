"""Parses event times, from epoch numbers, text or timestamps, into microseconds since 1970 in UTC."""

from datetime import UTC, datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator

from features.columns.arrays import to_mask
from features.columns.column import Column
from features.columns.digit_dates import refuse_digit_dates, restore_leading_zero
from features.columns.values import as_text, clean_text

TIME_TYPE = pa.timestamp("us", "UTC")
# All times and durations are in microseconds.
SECOND = 1_000_000
HOUR = 3600 * SECOND
YEAR_1900 = -2_208_988_800 * SECOND
YEAR_2200 = 7_258_118_400 * SECOND
MICROS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}

_COMPACT_DATE = r"^((?:19|20|21)\d\d)(0[1-9]|1[0-2])([0-3]\d)"
_ISO_TIME = r"^\d{4}-\d\d-\d\d(T\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_UTC_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)$"
# Applied in order, each brings one unambiguous spelling closer to ISO 8601.
_ISO_REWRITES = (
    (_COMPACT_DATE + "$", r"\1-\2-\3"),
    (_COMPACT_DATE + r"T?([0-2]\d)([0-5]\d)([0-5]\d)(Z?)$", r"\1-\2-\3T\4:\5:\6\7"),
    (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)($|[ T])", r"\1-0\2\3"),
    (r"^(\d{4}-\d\d-\d\d) +", r"\1T"),
    (r"T(\d):", r"T0\1:"),
    (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),
    (r" *(UTC|GMT)$", "Z"),
    (r" +([-+]\d\d(:?\d\d)?)$", r"\1"),
)


def _check_time_zone(zone: str) -> str:
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{zone}" is not a time zone. Use a name such as UTC or Asia/Shanghai.') from None
    return zone


def _check_time_format(time_format: str) -> str:
    if time_format not in MICROS_PER_UNIT and "%" not in time_format:
        raise ValueError("expected s, ms, us, ns, or a strptime pattern such as %d/%m/%Y %H:%M.")
    return time_format


# The types of the pipeline file's `timezone` and `time_format` keys.
TimeZone = Annotated[str, AfterValidator(_check_time_zone)]
TimeFormat = Annotated[str, AfterValidator(_check_time_format)]


def to_datetime(micros: int) -> datetime:
    """Converts microseconds since 1970 to a UTC datetime, rounded down to the second."""
    return datetime.fromtimestamp(micros // SECOND, UTC)


def parse_event_times(column: Column, zone: str, time_format: str | None = None) -> pa.Array:
    """The column as `TIME_TYPE`, with nulls for missing times. A time without an offset is in `zone`.

    `time_format` is a strptime pattern, the unit of epoch numbers, or None to tell each value's form by its looks.
    """
    data_type = column.array.type
    if pa.types.is_date(data_type):
        micros = _localize(column.array.cast(pa.timestamp("us")), zone)
    elif pa.types.is_timestamp(data_type):
        micros = _localize(column.array.cast(pa.timestamp("us", data_type.tz), safe=False), zone)
    elif pa.types.is_nested(data_type) or pa.types.is_temporal(data_type) or pa.types.is_boolean(data_type):
        column.raise_wrong_type("times")
    elif time_format and "%" in time_format:
        micros = _parse_with_pattern(column, time_format, zone)
    else:
        micros = _parse_if_all_epochs(column, time_format)
        if micros is None:
            micros = _parse_mixed_forms(column, zone, time_format)
        if time_format is None:
            _refuse_spreadsheet_days(column, micros)
    outside = to_mask(pc.or_(pc.less(micros, YEAR_1900), pc.greater_equal(micros, YEAR_2200)))
    column.refuse_rows(outside, "are not times between 1900 and 2200", "If the unit is wrong, set source.time_format.")
    return micros.cast(TIME_TYPE)


def _refuse_spreadsheet_days(column: Column, micros: pa.Array) -> None:
    """Refuses times that are all a spreadsheet's day numbers: its dates of 1995 to 2050 are 35,000 to 55,000."""
    seconds = micros.drop_null().to_numpy() / SECOND
    if len(seconds) and (abs(seconds - 45_000) < 10_000).all():
        fix = "Save them as dates; or, if they are epoch seconds, set source.time_format to s."
        column.refuse_rows(to_mask(micros.is_valid()), "look like a spreadsheet's day numbers", fix)


def _localize(timestamps: pa.Array, zone: str) -> pa.Array:
    """Microseconds as int64. Timestamps without a zone are taken to be in `zone`."""
    if timestamps.type.tz is None and zone != "UTC":
        timestamps = pc.assume_timezone(timestamps, zone, ambiguous="earliest", nonexistent="latest")
    return timestamps.cast(pa.int64())


def _parse_if_all_epochs(column: Column, unit: str | None) -> pa.Array | None:
    """Parses the usual case quickly: all integers, none like 20250301 or 20250301223000. Otherwise returns None."""
    try:
        integers = column.array.cast(pa.int64())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    size = np.abs(integers.fill_null(0).to_numpy())
    if unit is None and (((size > 19e6) & (size < 22e6)) | ((size > 19e12) & (size < 22e12))).any():
        return None
    return _parse_integer_epochs(column, integers, unit)


def _parse_integer_epochs(column: Column, integers: pa.Array, unit: str | None) -> pa.Array:
    micros = _epochs_to_micros(integers, unit)
    if unit is None:
        refuse_digit_dates(column, integers, micros.fill_null(0).to_numpy() // SECOND)
    return micros


def _epochs_to_micros(numbers: pa.Array, unit: str | None) -> pa.Array:
    values = numbers.fill_null(0).to_numpy()
    if unit:
        scale = np.full(len(values), MICROS_PER_UNIT[unit])
    else:
        # The units' ranges for the years 1973 to 2200 do not overlap, so a value's size tells its unit.
        size = np.abs(values.astype(np.float64))
        scale = np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)
    micros = np.clip(np.round(values * scale), YEAR_1900 - 1, YEAR_2200).astype(np.int64)
    if values.dtype == np.int64:  # nanoseconds have more digits than a float64
        micros = np.where(scale < 1, values // 1000, micros)
    return pa.array(micros, mask=to_mask(numbers.is_null()))


def _parse_mixed_forms(column: Column, zone: str, unit: str | None) -> pa.Array:
    """Parses a column in which each value may be an epoch number or a spelling of ISO 8601."""
    text = pc.utf8_upper(clean_text(as_text(column.array)))
    text = pc.replace_substring_regex(text, r"^(\d{1,18})\.0*$", r"\1")
    eight_digits = to_mask(pc.match_substring_regex(text, r"^\d{8}$"))
    if unit is None:
        for spelling, replacement in _ISO_REWRITES:
            text = pc.replace_substring_regex(text, spelling, replacement)

    def only_matching(regex: str) -> pa.Array:
        return pc.if_else(pc.match_substring_regex(text, regex), text, None)

    integers = only_matching(r"^-?\d{1,18}$|^[1-8]\d{18}$").cast(pa.int64())
    # If some 8-digit values were rewritten as dates, the others must not pass for seconds of 1970.
    if (eight_digits & to_mask(integers.is_null())).any():
        not_dates = eight_digits & to_mask(integers.is_valid())
        fix = "Set source.time_format to a pattern such as %y%m%d%H, or to s if they are all seconds."
        column.refuse_rows(not_dates, "are not dates like 20250301, as others are", fix)
    micros = pc.coalesce(
        _parse_integer_epochs(column, integers, unit),
        _epochs_to_micros(only_matching(r"^-?\d+\.\d*$").cast(pa.float64()), unit),
        _localize(_cast_or_null(only_matching(_ISO_TIME + "$"), pa.timestamp("us")), zone),
        _cast_or_null(only_matching(_ISO_TIME + _UTC_OFFSET), TIME_TYPE).cast(pa.int64()),
    )
    fix = "Times may be epoch numbers or ISO 8601. For another form set source.time_format, such as %d/%m/%Y %H:%M."
    column.refuse_rows(to_mask(pc.and_(text.is_valid(), micros.is_null())), "are not times, or are ambiguous", fix)
    return micros


def _cast_or_null(text: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Casts text, with null for invalid values such as 30 February. Arrow fails a whole cast, so this bisects."""
    try:
        return text.cast(data_type)
    except pa.ArrowInvalid:
        half = len(text) // 2
        if not half:
            return pa.nulls(1, data_type)
        return pa.concat_arrays([_cast_or_null(text[:half], data_type), _cast_or_null(text[half:], data_type)])


def _parse_with_pattern(column: Column, pattern: str, zone: str) -> pa.Array:
    # Arrow's strptime reads 30 February as 2 March, so Python's parses each distinct text.
    text = as_text(column.array)
    encoded = pc.if_else(clean_text(text).is_valid(), text, None).dictionary_encode()

    def parse(value: str) -> datetime | None:
        try:
            moment = datetime.strptime(restore_leading_zero(value.strip(), pattern), pattern)
        except ValueError:
            return None
        return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone))

    micros = pa.array(map(parse, encoded.dictionary.to_pylist()), TIME_TYPE).cast(pa.int64()).take(encoded.indices)
    bad = to_mask(pc.and_(encoded.is_valid(), micros.is_null()))
    column.refuse_rows(bad, f"do not match {pattern}", "Check source.time_format.")
    return micros
