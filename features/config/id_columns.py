"""The raw columns that hold ids: the values that cannot be ids, and what `source.normalize_ids` does to the others."""

import ast
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import Ragged, is_list, replace_leaves, to_mask
from features.columns.values import DEFAULT_SEPARATOR, to_plain_array
from features.config.feature_set import FeatureSet

FLOAT_ID_PATTERN = r"^-?\d+\.0+$"
THOUSANDS_ID_PATTERN = r"^-?[1-9]\d{0,2}(,\d{3})+$"
# Hex ids such as 12e45678 have neither a point nor a plus.
_ROUNDED = r"^\s*-?\d(([.,]\d+)?[eE]\+\d\d|\.\d+E\d\d?)\s*$"
_ITEM = r"""(np\.\w+\(.*?\)|'([^'\\]|\\.)*'|"([^"\\]|\\.)*"|-?\d[\d.]*|None|nan|null)"""
# As Python, numpy and JSON print a list; or as Spark does, without quotes.
_PRINTED_LIST = rf"^\[\s*({_ITEM}((\s*,\s*|\s+){_ITEM})*)?\s*\]$|^\[[^\[\]]+, [^\[\]]+\]$"
_INTERVAL = r"^\[-?[\d.]+,-?[\d.]+\]$"
_AS_A_NUMBER = re.compile(f"{FLOAT_ID_PATTERN}|{THOUSANDS_ID_PATTERN}", re.ASCII)
_SIGN_OF_A_FAULT = re.compile(r"[\[+]|\.\d+E")


def normalize_id(text: str) -> str:
    """An id in Unicode's composed form, without surrounding spaces, a float's `.0` or thousands commas."""
    text = unicodedata.normalize("NFC", text.strip())
    return text.partition(".")[0].replace(",", "") if _AS_A_NUMBER.match(text) else text


def text_bytes(text: pa.Array) -> np.ndarray:
    """The bytes of a string array's values, end to end. Testing these first spares most columns a regex."""
    _, offsets, data = text.buffers()
    if data is None or not len(text):
        return np.zeros(0, np.uint8)
    bounds = np.frombuffer(offsets, np.int32)
    return np.frombuffer(data, np.uint8)[bounds[text.offset] : bounds[text.offset + len(text)]]


@dataclass(frozen=True)
class IdColumn:
    separators: tuple[str, ...] = ()
    """Those that divide a cell into ids."""
    joiner: str = DEFAULT_SEPARATOR
    """What comes between the ids of a printed list once it is normalized."""
    normalize: bool = False

    def normalized(self, array: pa.Array) -> pa.Array:
        """The column as it is, unless it is among `source.normalize_ids`."""
        return self.canonical(array) if self.normalize else array

    def canonical(self, array: pa.Array) -> pa.Array:
        if is_list(array.type):
            leaves = to_plain_array(Ragged.leaves(array).values)
            return replace_leaves(array, self.canonical(leaves).fill_null("")) if leaves.type == pa.string() else array
        if array.type != pa.string():
            return array
        distinct = array.dictionary_encode()
        listed = to_mask(pc.match_substring_regex(distinct.dictionary, _PRINTED_LIST))
        cells = [
            self.joiner.join(map(normalize_id, _items(cell))) if is_listed else self._normalized_cell(cell)
            for cell, is_listed in zip(distinct.dictionary.to_pylist(), listed.tolist(), strict=True)
        ]
        return pa.array([cell or None for cell in cells], pa.string()).take(distinct.indices)

    def _normalized_cell(self, cell: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, (*self.separators, DEFAULT_SEPARATOR)))})", cell)
        parts[::2] = map(normalize_id, parts[::2])
        return "".join(parts)

    def is_plain(self, values: Sequence[Any]) -> bool:
        """Whether it is sure that these values of a request are neither refused nor changed."""
        texts = [value for value in values if type(value) is str]
        if _SIGN_OF_A_FAULT.search("".join(texts)):
            return False
        if not self.normalize:
            return True
        return list not in set(map(type, values)) and all(self._normalized_cell(text) == text for text in texts)


def _items(printed: str) -> list[str]:
    inner = re.sub(r"np\.\w+\((.*?)\)", r"\1", printed[1:-1])
    bare = r"[^,]+" if "," in inner else r"\S+"
    items = []
    for token in re.findall(rf"""[\s,]*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?![\s,]){bare})""", inner):
        item = "" if token in ("None", "nan", "null") else token
        if token[0] in "'\"":
            with suppress(SyntaxError, ValueError):
                item = ast.literal_eval(token)
        items.append(item)
    return items


def find_id_columns(
    features: FeatureSet, keys: Iterable[str] = (), normalize: Sequence[str] = (), exact: Sequence[str] = ()
) -> dict[str, IdColumn]:
    """The columns that features take ids from, and `keys`. Nothing is done to `exact` ones, which are left out."""
    separators: dict[str, set[str]] = {name: set() for name in (*keys, *normalize)}
    joiners = {}
    for name, feature in features.features.items():
        columns = {reference for reference, feeder in features.references(name) if not feeder}
        for key in columns.intersection(features.past[name].by if name in features.past else ()):
            separators.setdefault(key, set())
        takes_ids = feature.type in ("id", "history", "timeline") and feature.discrete and not feature.is_weighted
        if not (takes_ids or feature.type in ("combo", "overlap")):
            continue
        for column in columns.intersection(feature.inputs):
            separators.setdefault(column, set()).update(filter(None, [feature.separator]))
            if feature.sequence and column in (feature.sequence.fields or feature.inputs):
                separators[column].add(feature.sequence.delimiter)
                joiners[column] = feature.sequence.delimiter
    return {
        name: IdColumn(tuple(sorted(marks)), joiners.get(name, DEFAULT_SEPARATOR), name in normalize)
        for name, marks in sorted(separators.items())
        if name not in exact
    }


def normalize_and_check_ids(name: str, array: pa.Array, columns: Mapping[str, IdColumn]) -> pa.Array:
    """A column of a request, normalized if it is to be. Raises `BadValues` as `require_usable` does."""
    if name in columns:
        array = columns[name].normalized(array)
        require_usable_id_column(Column(name, array))
    return array


def with_normalized_ids(table: pa.Table, columns: Mapping[str, IdColumn]) -> pa.Table:
    for number, name in enumerate(table.column_names):
        if name in columns and columns[name].normalize:
            table = table.set_column(number, name, columns[name].normalized(to_plain_array(table[name])))
    return table


def require_usable_ids(table: pa.Table, names: Iterable[str]) -> None:
    """Of those of these columns that the table has."""
    for name in names:
        if name in table.column_names:
            require_usable_id_column(Column.of(table, name))


def require_usable_id_column(column: Column) -> None:
    """Raises `BadValues` for rounded ids and printed lists."""
    if column.array.type != pa.string():
        return
    text, data = column.array, text_bytes(column.array)
    exact = f"add {column.name} to source.exact_ids."
    if (data == ord("+")).any() or ((data == ord(".")).any() and (data == ord("E")).any()):
        rounded = to_mask(pc.match_substring_regex(text, _ROUNDED))
        fix = f"Several ids may have become one: export them again, as text. If they are meant so, {exact}"
        column.refuse_rows(rounded, "are ids that were rounded, as a spreadsheet or a float does", fix)
    if (data == ord("[")).any():
        printed = pc.and_not(pc.match_substring_regex(text, _PRINTED_LIST), pc.match_substring_regex(text, _INTERVAL))
        fix = f"To read their items as ids, add {column.name} to source.normalize_ids. To take them as text, {exact}"
        column.refuse_rows(to_mask(printed), "are lists printed as text", fix)
