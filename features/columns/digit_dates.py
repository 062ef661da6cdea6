"""Dates written in digits alone, such as 2025030101, which could be mistaken for epoch numbers."""

import re
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import to_mask
from features.columns.values import Column

AMBIGUOUS_DIGITS = "could be dates in digits or epoch numbers"
_FIELDS = {
    "%Y": r"(?:19[7-9]\d|20[0-4]\d)",
    "%y": r"\d\d",
    "%m": r"(?:0[1-9]|1[0-2])",
    "%d": r"(?:0[1-9]|[12]\d|3[01])",
    "%H": r"(?:[01]\d|2[0-3])",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
}
_DATES = ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d")
_PATTERNS = (
    *(day + clock for day in _DATES for clock in ("", "%H", "%H%M", "%H%M%S")),
    "%d%m%y",
    "%m%d%y",
    "%Y%m",
)
_REGEXES = {pattern: "".join(_FIELDS[field] for field in re.findall("%.", pattern)) for pattern in _PATTERNS}
_ANY_DATE = f"^(?:{'|'.join(_REGEXES.values())})$"
_YEAR_1990 = 631_152_000
_LONGEST_RUN = 60
"""No more epoch numbers in a row than this can be read as dates: a minute's seconds."""


def with_leading_zero(digits: str, pattern: str) -> str:
    """1032025 as 01032025, for a pattern of digits alone. strptime would take it for 10 March."""
    if pattern.startswith("%Y") or not re.fullmatch("(%[YymdHMS])+", pattern) or not digits.isdigit():
        return digits
    width = len(pattern) + 2 * pattern.count("%Y")
    return digits.zfill(width) if len(digits) == width - 1 else digits


def refuse_digit_dates(column: Column, numbers: pa.Array, seconds: np.ndarray) -> None:
    """Raises if numbers that were taken for epochs are more likely dates. `seconds` has each as an epoch.

    They are if that time is before 1990 or in the future, and nearly all such numbers can be read as dates. That
    leaves alone the seconds since a log began. Other times are suspect only if very many can all be read as dates.
    """
    known = to_mask(numbers.is_valid())
    unlikely = known & (seconds >= 100_000) & ((seconds < _YEAR_1990) | (seconds > time.time() + 86_400))
    if unlikely.any():
        dates = unlikely & _fit_a_pattern(numbers)
        if dates.sum() > 0.75 * unlikely.sum():
            _refuse(column, numbers, dates)
    elif known.sum() > _LONGEST_RUN and re.match(_ANY_DATE, str(numbers[int(known.argmax())])):
        distinct = pc.unique(numbers.drop_null())
        if len(distinct) > _LONGEST_RUN and _fit_a_pattern(distinct).all():
            _refuse(column, numbers, known)


def _fit_a_pattern(numbers: pa.Array) -> np.ndarray:
    digits = numbers.cast(pa.string())
    padded = pc.binary_join_element_wise("0", digits, "")  # a column of integers has lost the leading zero
    return to_mask(pc.or_(pc.match_substring_regex(digits, _ANY_DATE), pc.match_substring_regex(padded, _ANY_DATE)))


def _refuse(column: Column, numbers: pa.Array, dates: np.ndarray) -> None:
    sample = [str(number) for number in pc.unique(numbers.filter(dates))[:200].to_pylist()]
    fits = {
        pattern: sum(bool(re.fullmatch(regex, digits.zfill(len(digits) + len(digits) % 2))) for digits in sample)
        for pattern, regex in _REGEXES.items()
    }
    best = " or ".join(f'"{pattern}"' for pattern, count in fits.items() if count == max(fits.values()))
    unit = "s" if int(sample[0]) < 10**11 else "ms"
    fix = f"Set source.time_format to {best} for dates, or to {unit} for epoch numbers."
    column.refuse_rows(dates, AMBIGUOUS_DIGITS, fix)
