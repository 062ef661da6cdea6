"""Finds an id that is spelt in two ways, such as 101 and 101.0, which would be two ids and would miss a join.

A spelling is odd if it differs from the id's `canonical` form. Each chunk of a file is compared with itself, and with
samples of the other files that hold the same ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import Ragged, to_mask
from features.columns.values import DEFAULT_SEPARATOR, as_text, to_plain_array
from features.config.id_columns import FLOAT_ID_PATTERN, THOUSANDS_ID_PATTERN, IdColumn, normalize_id, text_bytes
from features.io.chunk import FileChunk
from features.runtime.errors import RecmillError, excerpt

MAX_FLOAT_IDS = 100
"""A column of values like 101.0 may be versions or sizes. With more distinct values than this, they are mangled ids."""
_PADDED = r"^[\s\p{Z}]|[\s\p{Z}]$"
_DECOMPOSED = r"[\p{M}\x{1100}-\x{11ff}\x{2126}\x{212a}\x{212b}\x{f900}-\x{faff}]"
Style = Literal["integers", "floats", "padded", "other"]


@dataclass(frozen=True)
class IdSpellings:
    """The distinct ids of some rows, and how they are spelt."""

    origin: str
    """Where the rows are from, for messages."""
    ids: pa.Array
    odd: dict[str, str]
    """Maps each id that is not in its canonical form to that form."""
    style: Style
    """The style that all of the ids have in common, or "other"."""

    @classmethod
    def from_array(cls, origin: str, array: pa.Array, rules: IdColumn) -> "IdSpellings":
        """Gathers the ids of a column, splitting cells that hold several."""
        ids = pc.unique(_split_ids(array, rules).values)
        ids = ids.filter(pc.not_equal(ids, ""))

        def ids_like(pattern: str) -> pa.Array:
            return ids.filter(pc.match_substring_regex(ids, pattern))

        floats = ids_like(FLOAT_ID_PATTERN)
        padded = ids_like(_PADDED)
        if len(floats) and len(ids_like(r"^\d+\.\d[\d.]*$")) > len(ids_like(r"^\d+\.0+$")):
            floats = floats[:0]  # beside 10.1, 10.0 is a version
        suspects = pa.concat_arrays([floats, padded, ids_like(THOUSANDS_ID_PATTERN), ids_like(_DECOMPOSED)]).to_pylist()
        odd = {text: form for text in suspects if (form := normalize_id(text)) != text}
        style: Style = "other"
        if len(ids) == len(floats) > 0:
            style = "floats"
        elif len(ids) == len(ids_like(r"^-?\d+$")) > 0:
            style = "integers"
        elif len(ids) == len(padded) > 0:
            style = "padded"
        return cls(origin, ids, odd, style)

    def find_clash(self, other: "IdSpellings") -> tuple[str, str] | None:
        """Returns (one of these ids, one of `other`'s) if the pair shows differing spellings, or else None."""
        other_spellings = {form: text for text, form in other.odd.items()}
        for text, form in self.odd.items():
            if other_spellings.get(form, text) != text:
                return text, other_spellings[form]
        if pair := self._find_odd_beside_canonical(other):
            return pair
        pair = other._find_odd_beside_canonical(self)
        return (pair[1], pair[0]) if pair else None

    def _find_odd_beside_canonical(self, other: "IdSpellings") -> tuple[str, str] | None:
        if not self.odd:
            return None
        in_other = to_mask(pc.is_in(pa.array(list(self.odd.values()), pa.string()), other.ids))
        if in_other.any():
            return list(self.odd.items())[int(in_other.argmax())]
        # Samples of many ids may have none in common, so their styles are compared too.
        if self.style == "padded":
            styles_clash = len(self.ids) > 1 and len(other.ids) > 1 and not other.odd
        else:
            styles_clash = self.style == "floats" and other.style == "integers"
        return (next(iter(self.odd)), other.ids[0].as_py()) if styles_clash else None


def may_have_odd_spellings(array: pa.Array, rules: IdColumn) -> bool:
    """A quick test that rules out odd spellings for most columns, without building their `IdSpellings`."""
    values = to_plain_array(Ragged.leaves(array).values) if pa.types.is_nested(array.type) else array
    if values.type != pa.string() or not len(data := text_bytes(values)):
        return False
    if data.min() > ord(" ") and data.max() < 128 and not ((data == ord(".")) | (data == ord(","))).any():
        return False
    if rules.separators or (data == ord(DEFAULT_SEPARATOR)).any():
        values = _split_ids(values, rules).values
    odd_pattern = f"{FLOAT_ID_PATTERN}|{THOUSANDS_ID_PATTERN}|{_PADDED}|{_DECOMPOSED}"
    return bool(to_mask(pc.match_substring_regex(pc.unique(values), odd_pattern)).any())


def require_one_spelling(
    chunk: FileChunk, name: str, setting_name: str, rules: IdColumn, samples: Sequence[IdSpellings]
) -> None:
    """Raises if the chunk's column `name` spells an id in two ways, or differently from one of the `samples`.

    `setting_name` is the column's name as it would be listed in `source.normalize_ids`.
    """
    array = to_plain_array(chunk.table[name])
    if rules.normalize or not (any(sample.odd for sample in samples) or may_have_odd_spellings(array, rules)):
        return

    def refuse(text: str, problem: str) -> NoReturn:
        ids = _split_ids(array, rules)
        row = ids.row_indices[pc.index(ids.values, text).as_py()]
        column = name.removesuffix(" (key)")
        raise RecmillError(
            f"{chunk.origin}, {chunk.describe_row(row)}: column {column} has {excerpt(text)}, {problem}. "
            f"To read them as the same id, add {setting_name} to source.normalize_ids. To keep them distinct, add "
            f"{setting_name} to source.exact_ids."
        )

    spellings = IdSpellings.from_array("this file", array, rules)
    for other in (spellings, *samples):
        if pair := spellings.find_clash(other):
            text, other_text = pair
            cause = _likely_cause(text if text in spellings.odd else other_text)
            refuse(text, f"and {other.origin} has {excerpt(other_text)}. {cause}, so they would not match")
    if spellings.style == "floats" and len(spellings.ids) > MAX_FLOAT_IDS:
        first = spellings.ids[0].as_py()
        refuse(first, f"which would not match {normalize_id(first)}. {_likely_cause(first)}")


def _split_ids(array: pa.Array, rules: IdColumn) -> Ragged:
    """Returns each row's ids as text."""
    cells = Ragged.leaves(array)
    values = to_plain_array(cells.values)
    if pa.types.is_nested(values.type):  # not ids, which their feature will say
        return Ragged.of(pa.nulls(len(array), pa.string()))
    cells = cells.with_values(as_text(values)).drop_null()
    for separator in (*rules.separators, DEFAULT_SEPARATOR):
        parts = Ragged.of(pc.split_pattern(cells.values, separator))
        cells = Ragged(parts.values, np.diff(parts.offsets[cells.offsets]), is_list_column=True)
    return cells


def _likely_cause(odd_id: str) -> str:
    if odd_id != odd_id.strip():
        return "Some ids have spaces around them"
    if re.match(THOUSANDS_ID_PATTERN, odd_id):
        return "Some ids have thousands commas"
    if odd_id.isascii():
        return "Some ids were written as floats, as pandas does in a column with a missing value"
    return "Some ids are in another Unicode form"
