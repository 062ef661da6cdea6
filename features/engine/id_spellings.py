"""Finds one id that is spelt in two ways, such as 101 and 101.0, which would be two ids and would miss a join.

Each chunk of a file is compared with itself, and with samples of the other files that hold the same ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import Ragged, to_mask
from features.columns.values import DEFAULT_SEPARATOR, as_text, to_plain_array
from features.config.id_columns import FLOAT_ID_PATTERN, THOUSANDS_ID_PATTERN, IdColumn, normalize_id, text_bytes
from features.io.chunk import FileChunk
from features.runtime.errors import RecmillError, excerpt

MANY_FLOATS = 100
"""More distinct values like 101.0 than this, and no others, are not versions or sizes."""
_PADDED = r"^[\s\p{Z}]|[\s\p{Z}]$"
_DECOMPOSED = r"[\p{M}\x{1100}-\x{11ff}\x{2126}\x{212a}\x{212b}\x{f900}-\x{faff}]"
Style = Literal["integers", "floats", "padded", "other"]


@dataclass(frozen=True)
class IdSpellings:
    """The distinct ids of some rows."""

    origin: str
    ids: pa.Array
    odd: dict[str, str]
    """Those that are not in their canonical form, each with that form."""
    style: Style

    @classmethod
    def of(cls, origin: str, array: pa.Array, column: IdColumn) -> "IdSpellings":
        ids = pc.unique(_ids(array, column).values)
        ids = ids.filter(pc.not_equal(ids, ""))

        def matching(pattern: str) -> pa.Array:
            return ids.filter(pc.match_substring_regex(ids, pattern))

        floats, padded = matching(FLOAT_ID_PATTERN), matching(_PADDED)
        if len(floats) and len(matching(r"^\d+\.\d[\d.]*$")) > len(matching(r"^\d+\.0+$")):
            floats = floats[:0]  # beside 10.1, 10.0 is a version
        suspects = pa.concat_arrays([floats, padded, matching(THOUSANDS_ID_PATTERN), matching(_DECOMPOSED)]).to_pylist()
        odd = {text: form for text in suspects if (form := normalize_id(text)) != text}
        style: Style = "other"
        if len(ids) == len(floats) > 0:
            style = "floats"
        elif len(ids) == len(matching(r"^-?\d+$")) > 0:
            style = "integers"
        elif len(ids) == len(padded) > 0:
            style = "padded"
        return cls(origin, ids, odd, style)

    def clash(self, other: "IdSpellings") -> tuple[str, str] | None:
        """One of these ids, and one of the other's that is the same but for its spelling, or shows that some are."""
        theirs = {form: text for text, form in other.odd.items()}
        for text, form in self.odd.items():
            if theirs.get(form, text) != text:
                return text, theirs[form]
        if pair := self._odd_beside_plain(other):
            return pair
        pair = other._odd_beside_plain(self)
        return (pair[1], pair[0]) if pair else None

    def _odd_beside_plain(self, other: "IdSpellings") -> tuple[str, str] | None:
        if not self.odd:
            return None
        found = to_mask(pc.is_in(pa.array(list(self.odd.values()), pa.string()), other.ids))
        if found.any():
            return list(self.odd.items())[int(found.argmax())]
        # Samples of many ids may have none in common.
        return (next(iter(self.odd)), other.ids[0].as_py()) if _styles_clash(self, other) else None


def _styles_clash(odd: IdSpellings, plain: IdSpellings) -> bool:
    if odd.style == "padded":
        return len(odd.ids) > 1 and len(plain.ids) > 1 and not plain.odd
    return (odd.style, plain.style) == ("floats", "integers")


def _ids(array: pa.Array, column: IdColumn) -> Ragged:
    cells = Ragged.leaves(array)
    values = to_plain_array(cells.values)
    if pa.types.is_nested(values.type):  # not ids, which their feature will say
        return Ragged.of(pa.nulls(len(array), pa.string()))
    cells = cells.holding(as_text(values)).drop_null()
    for separator in (*column.separators, DEFAULT_SEPARATOR):
        parts = Ragged.of(pc.split_pattern(cells.values, separator))
        cells = Ragged(parts.values, parts.offsets[cells.offsets[1:]] - parts.offsets[cells.offsets[:-1]], True)
    return cells


def may_have_odd_spellings(array: pa.Array, column: IdColumn) -> bool:
    values = to_plain_array(Ragged.leaves(array).values) if pa.types.is_nested(array.type) else array
    if values.type != pa.string() or not len(data := text_bytes(values)):
        return False
    if data.min() > ord(" ") and data.max() < 128 and not ((data == ord(".")) | (data == ord(","))).any():
        return False
    if column.separators or (data == ord(DEFAULT_SEPARATOR)).any():
        values = _ids(values, column).values
    return bool(
        to_mask(
            pc.match_substring_regex(
                pc.unique(values), f"{FLOAT_ID_PATTERN}|{THOUSANDS_ID_PATTERN}|{_PADDED}|{_DECOMPOSED}"
            )
        ).any()
    )


def require_one_spelling(
    chunk: FileChunk, name: str, setting: str, column: IdColumn, others: Sequence[IdSpellings]
) -> None:
    """Of the chunk's column `name`, which `source.normalize_ids` would call `setting`."""
    array = to_plain_array(chunk.table[name])
    if column.normalize or not (any(other.odd for other in others) or may_have_odd_spellings(array, column)):
        return

    def refuse(text: str, problem: str) -> NoReturn:
        cells = _ids(array, column)
        row = cells.parents[pc.index(cells.values, text).as_py()]
        raise RecmillError(
            f"{chunk.origin}, {chunk.where(row)}: column {name.removesuffix(' (key)')} has {excerpt(text)}, {problem}. "
            f"To read such ids alike, add {setting} to source.normalize_ids. To keep each as it is spelt, add "
            f"{setting} to source.exact_ids."
        )

    spellings = IdSpellings.of("this file", array, column)
    for other in (spellings, *others):
        if pair := spellings.clash(other):
            odd = pair[0] if pair[0] in spellings.odd else pair[1]
            refuse(pair[0], f"and {other.origin} has {excerpt(pair[1])}. {_cause(odd)}, so they would not match")
    if spellings.style == "floats" and len(spellings.ids) > MANY_FLOATS:
        first = spellings.ids[0].as_py()
        refuse(first, f"which would not match {normalize_id(first)}. {_cause(first)}")


def _cause(odd: str) -> str:
    if odd != odd.strip():
        return "Some ids have spaces around them"
    if re.match(THOUSANDS_ID_PATTERN, odd):
        return "Some ids have thousands commas"
    if odd.isascii():
        return "Some ids were written as floats, as pandas does in a column with a missing value"
    return "Some ids are in another Unicode form"
