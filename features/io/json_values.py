"""Turns parsed JSON records into Arrow columns. Where a column's values differ in type, they all become text."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from features.columns.values import DEFAULT_SEPARATOR, EXACT_FLOAT_LIMIT

ColumnTypes = dict[str, set[pa.DataType]]


def json_text(value: Any) -> str | None:
    """A value as text that is exact for ids and numbers alike. A list's items are joined, and NaN is null."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list):
        return DEFAULT_SEPARATOR.join(json_text(item) or "" for item in value)
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOAT_LIMIT:
        return str(int(value))
    return None if value != value else json.dumps(value)  # only NaN differs from itself


def records_to_table(records: list[Any]) -> pa.Table:
    """A column for each key of the dicts, and one named `outer.inner` for each key of a nested dict."""
    return pa.table(_to_columns(records, prefix=""))


def _to_columns(records: list[Any], prefix: str) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for key in dict.fromkeys(key for record in records if record for key in record):
        values = [record.get(key) if record else None for record in records]
        value_types = {type(value) for value in values} - {type(None)}
        if value_types == {dict}:
            columns |= _to_columns(values, f"{prefix}{key}.") or {prefix + key: pa.nulls(len(values))}
        else:
            columns[prefix + key] = _to_array(values, value_types)
    return columns


def _to_array(values: list[Any], value_types: set[type]) -> pa.Array:
    if len(value_types) <= 1 or value_types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):  # as for an integer that the type cannot hold exactly
            return pa.array(values)
    return pa.array(map(json_text, values), pa.string())


def collect_column_types(tables: Iterable[pa.Table]) -> ColumnTypes:
    """Every type that each column has in some chunk, for a format without a fixed schema."""
    column_types: ColumnTypes = {}
    for table in tables:
        for field in table.schema:
            column_types.setdefault(field.name, set()).update({field.type} - {pa.null()})
    return column_types


def cast_to_common_types(table: pa.Table, column_types: ColumnTypes) -> pa.Table:
    """Casts one chunk to the schema that suits all chunks, given their `collect_column_types`."""
    columns = {}
    for name, data_types in column_types.items():
        column = table[name] if name in table.column_names else pa.nulls(len(table))
        if len(data_types) > 1:
            columns[name] = pa.array(map(json_text, column.to_pylist()), pa.string())
        else:
            columns[name] = column.cast(next(iter(data_types), pa.null()))
    return pa.table(columns)
