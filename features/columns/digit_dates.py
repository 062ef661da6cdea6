"""Refuses dates written in digits alone, such as 2025030101, which would otherwise be read as epoch numbers."""

import re
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.arrays import to_mask
from features.columns.column import Column

AMBIGUOUS_DIGITS = "could be dates in digits or epoch numbers"
_DIRECTIVE_REGEXES = {
    "%Y": r"(?:19[7-9]\d|20[0-4]\d)",
    "%y": r"\d\d",
    "%m": r"(?:0[1-9]|1[0-2])",
    "%d": r"(?:0[1-9]|[12]\d|3[01])",
    "%H": r"(?:[01]\d|2[0-3])",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
}
_PATTERNS = (
    *(day + clock for day in ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d") for clock in ("", "%H", "%H%M", "%H%M%S")),
    "%d%m%y",
    "%m%d%y",
    "%Y%m",
)
_PATTERN_REGEXES = {pattern: re.sub("%.", lambda match: _DIRECTIVE_REGEXES[match[0]], pattern) for pattern in _PATTERNS}
_ANY_DATE = f"^(?:{'|'.join(_PATTERN_REGEXES.values())})$"
_YEAR_1990 = 631_152_000
"""The start of 1990, in seconds since the epoch."""
_MAX_DATE_LIKE_EPOCHS = 60
"""Up to this many consecutive epoch numbers can all be read as dates by chance: the seconds of one minute."""


def restore_leading_zero(digits: str, pattern: str) -> str:
    """Pads 1032025 to 01032025 if the strptime `pattern` has only digits. Unpadded, it would be read as 10 March."""
    if pattern.startswith("%Y") or not re.fullmatch("(%[YymdHMS])+", pattern) or not digits.isdigit():
        return digits
    width = len(pattern) + 2 * pattern.count("%Y")
    return digits.zfill(width) if len(digits) == width - 1 else digits


def refuse_digit_dates(column: Column, numbers: pa.Array, seconds: np.ndarray) -> None:
    """Raises BadValues if `numbers`, which were read as the epoch `seconds`, are more likely dates in digits.

    They count as dates if the times are before 1990 or in the future, and most of those numbers are valid dates. So
    seconds since the start of a log still pass. Plausible times are refused only if many distinct ones are all valid
    dates.
    """
    valid = to_mask(numbers.is_valid())
    implausible = valid & (seconds >= 100_000) & ((seconds < _YEAR_1990) | (seconds > time.time() + 86_400))
    if implausible.any():
        dates = implausible & _could_be_dates(numbers)
        if dates.sum() > 0.75 * implausible.sum():
            _refuse_with_patterns(column, numbers, dates)
    elif valid.sum() > _MAX_DATE_LIKE_EPOCHS and re.match(_ANY_DATE, str(numbers[int(valid.argmax())])):
        distinct = pc.unique(numbers.drop_null())
        if len(distinct) > _MAX_DATE_LIKE_EPOCHS and _could_be_dates(distinct).all():
            _refuse_with_patterns(column, numbers, valid)


def _could_be_dates(numbers: pa.Array) -> np.ndarray:
    digits = numbers.cast(pa.string())
    padded = pc.binary_join_element_wise("0", digits, "")  # a column of integers has lost the leading zero
    return to_mask(pc.or_(pc.match_substring_regex(digits, _ANY_DATE), pc.match_substring_regex(padded, _ANY_DATE)))


def _refuse_with_patterns(column: Column, numbers: pa.Array, dates: np.ndarray) -> None:
    """Raises BadValues for the rows in `dates`, suggesting the `time_format` patterns that fit a sample best."""
    sample = [str(number) for number in pc.unique(numbers.filter(dates))[:200].to_pylist()]
    padded = [f"0{digits}" if len(digits) % 2 else digits for digits in sample]
    match_counts = {
        pattern: sum(bool(re.fullmatch(regex, digits)) for digits in padded)
        for pattern, regex in _PATTERN_REGEXES.items()
    }
    best = " or ".join(f'"{pattern}"' for pattern, count in match_counts.items() if count == max(match_counts.values()))
    unit = "s" if int(sample[0]) < 10**11 else "ms"
    fix = f"Set source.time_format to {best} for dates, or to {unit} for epoch numbers."
    column.refuse_rows(dates, AMBIGUOUS_DIGITS, fix)
