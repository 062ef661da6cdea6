"""What each column of a sample seems to hold."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column, convert_or_null
from features.columns.digit_dates import AMBIGUOUS_DIGITS
from features.columns.ragged import Ragged, to_mask
from features.columns.times import SECOND, parse_event_times
from features.runtime.errors import BadValues, RecmillError

PLAUSIBLE_TIMES = (631_152_000 * SECOND, 4_102_444_800 * SECOND)  # 1990 to 2100
_ID_WORDS = (
    r"(^|_)(id|uid|user|item|movie|video|author|product|sku|ad|shop|code|zip|category|type|tab|tag)s?$"
    r"|(?<!pa|al|br|vo|ol|ap|qu)id$"  # itemid, but not paid or valid
)


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    words: str
    """The name in lower case, with underscores between its words."""
    ids: Ragged | None
    numbers: Ragged | None
    times: np.ndarray | None
    separator: str | None
    missing: float
    odd: str | None
    """If nearly all values are numbers, one that is not."""
    padded: bool
    """Whether some value has a leading zero, as no quantity has."""
    digit_dates: bool
    """Whether its values could be dates in digits, such as 14102100, or else epoch numbers."""

    @classmethod
    def of(cls, column: Column, time_format: str | None = None) -> "Profile":
        ids = numbers = times = None
        words = re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name)).lower().strip("_")
        with suppress(RecmillError):
            numbers = column.numbers().drop_null()
        separator = _separator(column) if numbers is None or re.search(_ID_WORDS, words) else None
        with suppress(RecmillError):
            ids = column.ids(separator)
        digit_dates = False
        try:
            found = parse_event_times(column, "UTC", time_format).cast(pa.int64()).drop_null().to_numpy()
            if len(found) and (time_format or PLAUSIBLE_TIMES[0] < found.min() <= found.max() < PLAUSIBLE_TIMES[1]):
                times = found
        except RecmillError as error:
            digit_dates = (
                isinstance(error, BadValues) and AMBIGUOUS_DIGITS in error.problem and len(error.rows) > len(column) / 2
            )
        cells = next((each for each in (numbers, ids) if each is not None), Ragged.of(column.array))
        padded = ids is not None and to_mask(pc.match_substring_regex(ids.values, r"^0\d")).any()
        odd = None
        if numbers is None and ids is not None and not ids.listed:
            failed = to_mask(pc.and_(column.presence().is_valid(), convert_or_null(Column.number, column).is_null()))
            odd = column.array[int(failed.argmax())].as_py() if 0 < failed.mean() < 0.05 else None
        missing = float((cells.lengths == 0).mean())
        return cls(column.name, words, ids, numbers, times, separator, missing, odd, bool(padded), digit_dates)

    @property
    def values(self) -> Ragged | None:
        return self.ids if self.is_id else self.numbers

    @property
    def distinct(self) -> int:
        return 0 if self.values is None else len(pc.unique(self.values.values))

    @property
    def is_binary(self) -> bool:
        cells = self.numbers
        return cells is not None and not cells.listed and set(pc.unique(cells.values).to_pylist()) == {0, 1}

    @property
    def named_as_id(self) -> bool:
        return bool(re.search(_ID_WORDS, self.words))

    @property
    def is_id(self) -> bool:
        if self.numbers is None or self.ids is None:
            return self.ids is not None
        numbers = self.numbers.values.to_numpy()
        # Serial numbers fill their range. A quantity thins out towards its end.
        distinct = np.unique(numbers)
        serial = len(distinct) >= 500 and len(distinct) > 0.9 * np.ptp(distinct)
        return bool(self.separator) or self.padded or ((self.named_as_id or serial) and (numbers % 1 == 0).all())


def _separator(column: Column) -> str | None:
    """A mark that cuts many values into parts that recur."""
    if column.array.type != pa.string():
        return None
    for mark in "|;,":
        if to_mask(pc.match_substring(column.array, mark)).mean() > 0.02:
            parts = column.ids(mark).values
            if len(pc.unique(parts)) < len(pc.unique(column.array)) and not to_mask(pc.starts_with(parts, " ")).any():
                return mark
    return None
