"""Turns raw values into typed ones: the text of an id, or a number."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import Ragged, as_array, is_list, to_mask
from features.runtime.errors import BadValues, RecmillError
from features.runtime.value_limit import check_value_count

DEFAULT_SEPARATOR = "\x1d"
EXACT_FLOAT_LIMIT = 2**53
MAX_CELL_VALUES = 100_000
NOT_AVAILABLE = pa.array(["", "\\n", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "nat"])
_COMMA_STYLE = r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[-+]?\d+)?$"
_POINT_STYLE = r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?$"
NUMBER_PATTERN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"


def refuse_rows(subject: str, bad: np.ndarray, problem: str, fix: str = "") -> None:
    """If any is flagged, and without quoting a value."""
    if bad.any():
        raise BadValues(subject, problem, np.flatnonzero(bad), len(bad), None, fix)


def to_plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without dictionary encoding, with every kind of text as `string`."""
    array = as_array(column)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array, pa.ExtensionArray):
        array = _bytes_as_text(array.storage, always_uuid=True) if array.type == pa.uuid() else array.storage
    if array.type in (pa.large_string(), pa.string_view(), pa.null()):
        return array.cast(pa.string())
    return array.cast(pa.float32()) if array.type == pa.float16() else array


def as_text(array: pa.Array) -> pa.Array:
    """Any plain value as text, a whole float being written as its integer."""
    if is_binary(array.type):
        try:
            return array.cast(pa.string())
        except pa.ArrowInvalid:
            return _bytes_as_text(array, always_uuid=False)
    if not pa.types.is_floating(array.type):
        return array.cast(pa.string())
    integers = pc.if_else(_is_whole(array), array, None).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(pc.is_nan(array), None, pc.coalesce(integers, array.cast(pa.string())))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(pa.types.is_fixed_size_binary(kind))


def _bytes_as_text(array: pa.Array, always_uuid: bool) -> pa.Array:
    """Bytes that are UTF-8 are that text. Otherwise 16 of them are a UUID in its usual form, and any others hex."""

    def text(value: bytes) -> str:
        if not always_uuid:
            with suppress(UnicodeError):
                return value.decode()
        digits = value.hex()
        if len(value) != 16:
            return digits
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"

    distinct = array.cast(pa.large_binary()).dictionary_encode()
    return pa.array(map(text, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


def _is_whole(floats: pa.Array) -> pa.Array:
    limit = 2**24 if floats.type == pa.float32() else EXACT_FLOAT_LIMIT
    return pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), float(limit)))


def replace_with_null(array: pa.Array, spellings: list[str]) -> pa.Array:
    """Makes null the text, or the numbers, that stand for a missing value."""
    if array.type == pa.string() or pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return pc.if_else(pc.is_in(as_text(array), pa.array(spellings, pa.string())), None, array)
    return array


@dataclass(frozen=True)
class Column:
    """A raw column. Its methods raise `BadValues` with the rows at fault."""

    name: str
    array: pa.Array
    decimal: str | None = None
    """The decimal mark of numbers written as text, if the pipeline file states it."""

    @classmethod
    def of(cls, table: pa.Table, name: str, decimal: str | None = None) -> "Column":
        return cls(name, to_plain_array(table[name]), decimal)

    def __len__(self) -> int:
        return len(self.array)

    def holding(self, values: pa.Array | Ragged) -> "Column":
        """Values that were made from this column's, and are blamed on it."""
        return replace(self, array=values.to_arrow() if isinstance(values, Ragged) else values)

    def repeated(self, rows: int) -> "Column":
        """A column of one row, as that many."""
        check_value_count(self.array.nbytes * rows // 8, f"column {self.name}")
        return self.holding(self.array.take(np.zeros(rows, np.int64)))

    def cells(self, separator: str | None = None) -> Ragged:
        """Each row's values, from a list or from separated text."""
        array = self.array
        if array.type == pa.string() and (separator or _holds(array, DEFAULT_SEPARATOR)):
            # A JSON column that mixes lists with text has become text, with its lists joined by the default.
            array = (
                pc.replace_substring(array, DEFAULT_SEPARATOR, separator)
                if separator and _holds(array, DEFAULT_SEPARATOR)
                else array
            )
            array = pc.split_pattern(array, separator or DEFAULT_SEPARATOR)
        cells = Ragged.of(array)
        if cells.listed and (crowded := cells.lengths > MAX_CELL_VALUES).any():
            problem = f"cells hold more than {MAX_CELL_VALUES:,} values"
            raise BadValues(f"column {self.name}", problem, np.flatnonzero(crowded), len(self), None, "Shorten them.")
        return Ragged(to_plain_array(cells.values), cells.lengths, cells.listed or separator is not None)

    def ids(self, separator: str | None = None) -> Ragged:
        """Each row's ids as text. Null, NaN and empty text give none."""
        cells = self.cells(separator)
        return cells.holding(self._id_text(cells)).drop_null()

    def text(self, joiner: str) -> pa.Array:
        """Each row as one text."""
        if not is_list(self.array.type):
            return as_text(self.array)
        cells = Ragged.leaves(self.array)
        return pc.if_else(
            cells.lengths > 0, pc.binary_join(cells.holding(as_text(cells.values)).to_arrow(), joiner), None
        )

    def presence(self) -> pa.Array:
        """As text, null where it says "not available"."""
        return clean_text(as_text(self.array))

    def id(self) -> pa.Array:
        """One id a row, or null."""
        cells = self._single()
        return cells.holding(self._id_text(cells)).to_arrow()

    def numbers(self, separator: str | None = None) -> Ragged:
        """Each row's numbers as float64, with nulls where one is missing."""
        cells = self.cells(separator)
        return cells.holding(self._floats(cells))

    def number(self) -> pa.Array:
        """One float64 a row, or null."""
        cells = self._single()
        return cells.holding(self._floats(cells)).to_arrow()

    def exact_number(self) -> pa.Array:
        """As `number`, for an expression, in which a 64-bit id must not be rounded."""
        numbers = self.number()
        if not pa.types.is_floating(self.array.type):
            rounded = to_mask(pc.greater_equal(pc.abs(numbers), float(EXACT_FLOAT_LIMIT)))
            fix = f"In where and labels, write cast({self.name} as decimal(38))."
            self.refuse_rows(rounded, "are too large to be exact", fix)
        return numbers

    def pairs(self, separator: str | None = None, mark: str = ":") -> tuple[Ragged, "Column"]:
        """Each row's keys, from a map or from `key:value` texts, and a column with one row for each key's value."""
        if pa.types.is_map(self.array.type):
            entries = Ragged.of(self.array.cast(pa.list_(self.array.type.field(0))))
            keys, values = (
                entries.holding(to_plain_array(entries.values.field(0))),
                to_plain_array(entries.values.field(1)),
            )
        else:
            entries = self.ids(separator)
            fix = "Write key:value pairs, or give JSON objects in a JSON file."
            self.refuse(
                entries, to_mask(pc.match_substring_regex(entries.values, r'^\s*\{\s*["\'}]')), "are JSON as text", fix
            )
            # The last mark divides them, as an id may hold one too.
            parts = Ragged.of(pc.split_pattern(entries.values, mark, max_splits=1, reverse=True))
            starts = parts.offsets[:-1]
            keys = replace(entries.holding(parts.values.take(starts)), listed=True)
            values = parts.values.take(pa.array(starts + 1, mask=parts.lengths < 2))
        keys = keys.holding(self._id_text(keys))
        named = to_mask(keys.values.is_valid())
        return keys.keep(named), self.holding(values.filter(named))

    def weighted(self, separator: str | None = None) -> tuple[Ragged, Ragged]:
        """Each row's keys, and the number of each. A key that has none has 1."""
        keys, values = self.pairs(separator)
        with blame_parent_rows(keys.parents, len(keys)):
            return keys, keys.holding(values.number().fill_null(1.0))

    def refuse(self, cells: Ragged, bad: np.ndarray, problem: str, fix: str) -> None:
        """Raises if any value of `cells` is marked in `bad`."""
        if bad.any():
            example = scalar_to_python(cells.values[int(bad.argmax())])
            rows = np.unique(cells.parents[bad])
            raise BadValues(f"column {self.name}", f"values {problem}", rows, len(cells), example, fix)

    def refuse_rows(self, bad: np.ndarray, problem: str, fix: str) -> None:
        self.refuse(Ragged(self.array, np.ones(len(self.array), np.int64), False), bad, problem, fix)

    def wrong_type(self, wanted: str) -> NoReturn:
        raise RecmillError(f"column {self.name} holds {self.array.type}, which cannot be read as {wanted}.")

    def _single(self) -> Ragged:
        if is_list(self.array.type):
            self.wrong_type("one value a row")
        return Ragged.of(self.array)

    def _id_text(self, cells: Ragged) -> pa.Array:
        values, kind = cells.values, cells.values.type
        if pa.types.is_decimal(kind):
            bad = to_mask(pc.not_equal(pc.trunc(values), values))
            self.refuse(cells, bad, "are not whole numbers, so not ids", "Use a raw feature for a quantity.")
            values = values.cast(pa.decimal256(76, 0))
        elif pa.types.is_floating(kind):
            bad = to_mask(pc.invert(pc.or_(_is_whole(values), pc.is_nan(values))))
            fix = "Floats round large ids: store ids as text or integers. For a quantity, use a raw feature."
            self.refuse(cells, bad, "are floats that are not exact whole numbers, so not ids", fix)
        elif pa.types.is_nested(kind) or (pa.types.is_temporal(kind) and not pa.types.is_date(kind)):
            self.wrong_type("ids")
        text = as_text(values)
        empty = pc.equal(pc.binary_length(text), 0)
        return pc.if_else(empty, None, text) if pc.any(empty).as_py() else text

    def _with_decimal_points(self, cells: Ragged, text: pa.Array) -> pa.Array:
        """Rewrites 2,5 and 1.234,5 and 1,234.5. Whether 1,234 is a thousand is told by the setting or its column."""
        text = pc.replace_substring_regex(text, r"(\d)[ '\x{a0}\x{202f}](\d{3})", r"\1\2")
        comma, point = (to_mask(pc.match_substring_regex(text, pattern)) for pattern in (_COMMA_STYLE, _POINT_STYLE))
        is_comma, is_point = comma & ~point, point & ~comma
        mark = self.decimal
        if mark is None and is_comma.any() != is_point.any():
            mark = "," if is_comma.any() else "."
        unclear = comma & point & to_mask(pc.match_substring_regex(text, "[.,]"))
        if self.decimal is None:
            # Alone, 1.234 is read with a decimal point; so beside decimal commas it cannot be read another way.
            dotted = to_mask(pc.match_substring(text, "."))
            doubtful = unclear & np.where(dotted, is_comma.any(), mark != ",")
            fix = 'Say which is the decimal mark, with `decimal: ","` or `decimal: "."`.'
            self.refuse(cells, doubtful, "could have a decimal mark or a thousands mark", fix)
        by_comma = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        text = pc.if_else(is_point | (unclear & (mark != ",")), pc.replace_substring(text, ",", ""), text)
        return pc.if_else(is_comma | (unclear & (mark == ",")), by_comma, text)

    def _floats(self, cells: Ragged) -> pa.Array:
        values = as_text(cells.values) if is_binary(cells.values.type) else cells.values
        if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type):
            self.wrong_type("numbers")
        numbers = None
        if not (self.decimal == "," and values.type == pa.string()):
            with suppress(pa.ArrowInvalid):
                numbers = values.cast(pa.float64(), safe=False)
        if numbers is None:
            text = self._with_decimal_points(cells, clean_text(values.cast(pa.string())))
            text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))
            bad = to_mask(pc.invert(pc.match_substring_regex(text, NUMBER_PATTERN)))
            self.refuse(cells, bad, "are not numbers", "If that means a missing value, add it to null_values.")
            numbers = text.cast(pa.float64())
        self.refuse(cells, to_mask(pc.is_inf(numbers)), "are infinite", "Add it to null_values, or mend the data.")
        not_a_number = pc.is_nan(numbers)
        return pc.if_else(not_a_number, None, numbers) if pc.any(not_a_number).as_py() else numbers


def scalar_to_python(value: pa.Scalar) -> object:
    """As Python has it, which is not every time that Arrow does."""
    try:
        return value.as_py()
    except (OverflowError, ValueError):
        return getattr(value, "value", None)


def clean_text(text: pa.Array) -> pa.Array:
    """Text that should be a number or a time: trimmed, in lower case, and null where it says "not available"."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.if_else(pc.is_in(text, NOT_AVAILABLE), None, text)


@contextmanager
def blame_parent_rows(parents: np.ndarray, rows: int) -> Iterator[None]:
    """For work on a column whose rows are parts of other rows: a refusal is passed on to their `parents`."""
    try:
        yield
    except BadValues as error:
        raise BadValues(
            error.subject, error.problem, np.unique(parents[error.rows]), rows, error.example, error.fix
        ) from None


def convert_or_null(convert: Callable[[Column], pa.Array], column: Column) -> pa.Array:
    """Converts a column, with nulls in place of the values that would be refused."""
    while True:
        try:
            return convert(column)
        except BadValues as error:
            bad = np.zeros(len(column.array), bool)
            bad[error.rows] = True
            column = column.holding(pc.if_else(bad, None, column.array))


def _holds(text: pa.Array, character: str) -> bool:
    data = text.buffers()[2]
    # The buffer may be shared with other slices, so a hit in it is confirmed on this one.
    if data is None or not (np.frombuffer(data, np.uint8) == ord(character)).any():
        return False
    return bool(pc.any(pc.match_substring(text, character)).as_py())
