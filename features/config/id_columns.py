"""Finds the raw columns that hold ids, refuses damaged ids in them, and applies `source.normalize_ids`."""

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
_ROUNDED_ID = r"^\s*-?\d(([.,]\d+)?[eE]\+\d\d|\.\d+E\d\d?)\s*$"
_LIST_ITEM = r"""(np\.\w+\(.*?\)|'([^'\\]|\\.)*'|"([^"\\]|\\.)*"|-?\d[\d.]*|None|nan|null)"""
# As Python, numpy and JSON print a list; or as Spark does, without quotes.
_PRINTED_LIST = rf"^\[\s*({_LIST_ITEM}((\s*,\s*|\s+){_LIST_ITEM})*)?\s*\]$|^\[[^\[\]]+, [^\[\]]+\]$"
_INTERVAL = r"^\[-?[\d.]+,-?[\d.]+\]$"
_ID_PRINTED_AS_NUMBER = re.compile(f"{FLOAT_ID_PATTERN}|{THOUSANDS_ID_PATTERN}", re.ASCII)
_MAY_BE_DAMAGED = re.compile(r"[\[+]|\.\d+E")


def normalize_id(text: str) -> str:
    """Returns an id in Unicode's composed form, without surrounding spaces, a float's `.0` or thousands commas."""
    text = unicodedata.normalize("NFC", text.strip())
    return text.partition(".")[0].replace(",", "") if _ID_PRINTED_AS_NUMBER.match(text) else text


def text_bytes(text: pa.Array) -> np.ndarray:
    """Returns the bytes of a string array's values, end to end. Scanning them is much cheaper than running a regex."""
    _, offsets, data = text.buffers()
    if data is None or not len(text):
        return np.zeros(0, np.uint8)
    bounds = np.frombuffer(offsets, np.int32)
    return np.frombuffer(data, np.uint8)[bounds[text.offset] : bounds[text.offset + len(text)]]


@dataclass(frozen=True)
class IdColumn:
    """How one raw column holds its ids."""

    separators: tuple[str, ...] = ()
    """The separators and sequence delimiters that divide a cell into ids."""
    joiner: str = DEFAULT_SEPARATOR
    """What comes between the ids of a printed list once it is normalized."""
    normalize: bool = False
    """Whether the column is among `source.normalize_ids`."""

    def normalize_if_enabled(self, array: pa.Array) -> pa.Array:
        """Returns `canonicalize(array)` if the column is to be normalized, and otherwise the array itself."""
        return self.canonicalize(array) if self.normalize else array

    def canonicalize(self, array: pa.Array) -> pa.Array:
        """Applies `normalize_id` to every id, and turns a list that was printed as text into joined ids."""
        if is_list(array.type):
            leaves = to_plain_array(Ragged.leaves(array).values)
            return (
                replace_leaves(array, self.canonicalize(leaves).fill_null("")) if leaves.type == pa.string() else array
            )
        if array.type != pa.string():
            return array
        distinct = array.dictionary_encode()
        is_printed_list = to_mask(pc.match_substring_regex(distinct.dictionary, _PRINTED_LIST))
        cells = [
            self.joiner.join(map(normalize_id, _parse_printed_list(cell))) if is_listed else self._normalize_cell(cell)
            for cell, is_listed in zip(distinct.dictionary.to_pylist(), is_printed_list.tolist(), strict=True)
        ]
        return pa.array([cell or None for cell in cells], pa.string()).take(distinct.indices)

    def _normalize_cell(self, cell: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, (*self.separators, DEFAULT_SEPARATOR)))})", cell)
        parts[::2] = map(normalize_id, parts[::2])  # the odd parts are the separators
        return "".join(parts)

    def is_plain(self, values: Sequence[Any]) -> bool:
        """A quick test of whether a request's values are certain to be neither refused nor changed by normalization."""
        texts = [value for value in values if type(value) is str]
        if _MAY_BE_DAMAGED.search("".join(texts)):
            return False
        if not self.normalize:
            return True
        return list not in set(map(type, values)) and all(self._normalize_cell(text) == text for text in texts)


def _parse_printed_list(printed: str) -> list[str]:
    inner = re.sub(r"np\.\w+\((.*?)\)", r"\1", printed[1:-1])
    unquoted_item = r"[^,]+" if "," in inner else r"\S+"
    items = []
    for token in re.findall(rf"""[\s,]*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?![\s,]){unquoted_item})""", inner):
        item = "" if token in ("None", "nan", "null") else token
        if token[0] in "'\"":
            with suppress(SyntaxError, ValueError):
                item = ast.literal_eval(token)
        items.append(item)
    return items


def find_id_columns(
    features: FeatureSet, keys: Iterable[str] = (), normalize: Sequence[str] = (), exact: Sequence[str] = ()
) -> dict[str, IdColumn]:
    """Returns an IdColumn for each column that features take ids from or that is in `keys` or `normalize`.

    The columns in `exact` are left out.
    """
    separators: dict[str, set[str]] = {name: set() for name in (*keys, *normalize)}
    joiners = {}
    for name, feature in features.features.items():
        columns = {reference.name for reference in features.references(name) if not reference.feature}
        if name in features.point_in_time:
            for key in columns.intersection(features.point_in_time[name].by):
                separators.setdefault(key, set())
        if not feature.reads_ids:
            continue
        for column in columns.intersection(feature.inputs):
            separators.setdefault(column, set())
            if feature.separator:
                separators[column].add(feature.separator)
            if feature.sequence and column in (feature.sequence.fields or feature.inputs):
                separators[column].add(feature.sequence.delimiter)
                joiners[column] = feature.sequence.delimiter
    return {
        name: IdColumn(tuple(sorted(separators[name])), joiners.get(name, DEFAULT_SEPARATOR), name in normalize)
        for name in sorted(separators)
        if name not in exact
    }


def normalize_and_check_ids(name: str, array: pa.Array, columns: Mapping[str, IdColumn]) -> pa.Array:
    """Returns a request's column, normalized if it is in `source.normalize_ids`. Raises BadValues for damaged ids."""
    if name in columns:
        array = columns[name].normalize_if_enabled(array)
        require_usable_id_column(Column(name, array))
    return array


def with_normalized_ids(table: pa.Table, columns: Mapping[str, IdColumn]) -> pa.Table:
    """Returns the table with its columns of `source.normalize_ids` normalized."""
    for index, name in enumerate(table.column_names):
        if name in columns and columns[name].normalize:
            table = table.set_column(index, name, columns[name].normalize_if_enabled(to_plain_array(table[name])))
    return table


def require_usable_ids(table: pa.Table, names: Iterable[str]) -> None:
    """Applies `require_usable_id_column` to each of the named columns that the table has."""
    for name in names:
        if name in table.column_names:
            require_usable_id_column(Column.of(table, name))


def require_usable_id_column(column: Column) -> None:
    """Raises BadValues for ids that were rounded to scientific notation, and for lists printed as text."""
    if column.array.type != pa.string():
        return
    text = column.array
    data = text_bytes(text)
    advice = f"add {column.name} to source.exact_ids."
    if (data == ord("+")).any() or ((data == ord(".")).any() and (data == ord("E")).any()):
        rounded = to_mask(pc.match_substring_regex(text, _ROUNDED_ID))
        fix = f"Several ids may have become one: export them again, as text. If they are correct, {advice}"
        column.refuse_rows(rounded, "are ids that were rounded, as a spreadsheet or a float does", fix)
    if (data == ord("[")).any():
        printed = pc.and_not(pc.match_substring_regex(text, _PRINTED_LIST), pc.match_substring_regex(text, _INTERVAL))
        fix = f"To read their items as ids, add {column.name} to source.normalize_ids. To take them as text, {advice}"
        column.refuse_rows(to_mask(printed), "are lists printed as text", fix)
