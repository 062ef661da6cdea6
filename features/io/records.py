"""Rows given as dicts, as Arrow columns. What a row means never depends on the rows beside it.

A column of Arrow has one type and no absent values. So rows that differ in a field's kind of value, or in whether they
have it, go into separate groups.
"""

import json
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from features.io.chunk import normalize_column_name
from features.io.formats.json import json_text
from features.io.reader import match_column
from features.runtime.errors import BadValues
from features.runtime.value_limit import check_group_count

Record = Mapping[str, Any]


class Absent:
    """Stands for a field that a row does not have."""


ABSENT, _NOTHING = Absent(), {type(None), Absent}
_PLAIN = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_REFUSALS = (pa.ArrowException, OverflowError, TypeError)


def extract_fields(records: Sequence[Record], wanted: Collection[str]) -> dict[str, list[Any]]:
    """The values of each wanted field that any of the records has. `a.b` may be nested, and `a` may be dotted."""
    keys = set(chain.from_iterable(records))
    found = {name: [record.get(name, ABSENT) for record in records] for name in wanted if name in keys}
    # A field that is wanted whole may hold another that is wanted by its path.
    if others := [
        k for k in keys if isinstance(k, str) and (k not in found or any(n.startswith(f"{k}.") for n in wanted))
    ]:
        beginnings = {normalize_column_name(key).partition(".")[0] for key in others}
        for name in (name for name in wanted if normalize_column_name(name).partition(".")[0] in beginnings):
            for values in _spelt_otherwise(records, name, others, keys):
                earlier = found.get(name, values)
                found[name] = [new if old is ABSENT else old for old, new in zip(earlier, values, strict=True)]
    return found


def _spelt_otherwise(records: Sequence[Record], name: str, others: list[str], keys: set[str]) -> Iterator[list[Any]]:
    if key := match_column(name, others):
        yield [record.get(key, ABSENT) for record in records]
    for at in (at for at, mark in enumerate(name) if mark == "."):
        if key := name[:at] if name[:at] in keys else match_column(name[:at], others):
            rest, parents = name[at + 1 :], (record.get(key, ABSENT) for record in records)
            inner = [own if isinstance(own, Mapping) else {rest: None} if own is None else {} for own in parents]
            yield from extract_fields(inner, [rest]).values()
    start = f"{name}."
    if any(key.startswith(start) for key in others):
        maps = ({str(k)[len(start) :]: own for k, own in row.items() if str(k).startswith(start)} for row in records)
        yield [own or ABSENT for own in maps]


def group_into_columns(
    fields: Mapping[str, list[Any]], rows: int, optional: Collection[str]
) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
    """Each group's row numbers and columns. It lacks the `optional` fields that its rows lack; others are null."""
    columns, marks = {}, []
    for name, values in fields.items():
        kinds = set(map(type, values))
        if (Absent in kinds and name in optional) or (column := _exactly(values, kinds)) is None:
            marks.append(_kinds(values, name in optional))
        else:
            columns[name] = column
    if not marks:
        yield np.arange(rows), columns
        return
    groups: dict[Hashable, list[int]] = {}
    for row, mark in enumerate(zip(*marks, strict=True)):
        groups.setdefault(mark, []).append(row)
    check_group_count(len(groups))
    for members in groups.values():
        own = {name: column.take(members) for name, column in columns.items()}
        for name in (name for name in fields if name not in columns):
            values = [fields[name][row] for row in members]
            if values[0] is not ABSENT or name not in optional:
                column = _exactly(values, set(map(type, values)))
                own[name] = _as_texts(name, values, members, rows) if column is None else column
        yield np.array(members), own


def _kinds(values: list[Any], optional: bool) -> list[object]:
    """A null goes with the first value that is none."""

    def kind(value: Any) -> object:
        if isinstance(value, list | tuple):
            return (
                frozenset(map(type, value))
                if not any(isinstance(v, list) for v in value)
                else frozenset(map(kind, value))
            )
        return str if type(value) is int else type(value)

    usual = next((kind(value) for value in values if type(value) not in _NOTHING), None)
    return [usual if value is None or (value is ABSENT and not optional) else kind(value) for value in values]


def _exactly(values: list[Any], kinds: set[type]) -> pa.Array | None:
    """None unless one type holds all of the values as they are."""
    if Absent in kinds:
        values = [None if value is ABSENT else value for value in values]
    kinds = kinds - _NOTHING
    if kinds == {int, str}:
        values, kinds = [value if value is None else str(value) for value in values], {str}
    if len(kinds) > 1 and kinds != {int, float}:
        return None
    kind = next(iter(kinds)) if len(kinds) == 1 else float if kinds else str
    if issubclass(kind, Mapping):
        entries = [None if own is None else list(_entries(own, "")) for own in values]
        return pa.array(entries, pa.map_(pa.string(), pa.string()))
    try:
        return pa.array(values, _PLAIN.get(kind))
    except _REFUSALS:
        return None


def _entries(record: Record, prefix: str) -> Iterator[tuple[str, str | None]]:
    """As a file's nested objects are read: one map, with dotted keys."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield from [(f"{prefix}{key}", ",".join(filter(None, map(json_text, value))))] if value else []
        elif value is not None:
            yield f"{prefix}{key}", json_text(value)


def _as_texts(name: str, values: list[Any], members: list[int], rows: int) -> pa.Array:
    """For integers past 64 bits, and lists of several kinds. A fraction must not pass for an id by becoming text."""

    def text(value: Any, row: int) -> Any:
        if isinstance(value, list | tuple):
            return [text(item, row) for item in value]
        if isinstance(value, Mapping) or (isinstance(value, float) and "." in (json_text(value) or "")):
            raise refusal(row)
        return json_text(value)

    def refusal(row: int) -> BadValues:
        example, fix = json.dumps(values[row], default=str), "Give a list one kind of value."
        return BadValues(f"column {name}", "values are mixed lists", np.array(members[row:][:1]), rows, example, fix)

    try:
        return pa.array([text(value, row) for row, value in enumerate(values)])
    except _REFUSALS:
        raise refusal(0) from None
