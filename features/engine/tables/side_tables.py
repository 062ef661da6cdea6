"""Side tables: which snapshot a day is joined with, the form in which rows are stored, and loading one into memory."""

from collections.abc import Iterable, Sequence
from datetime import date
from itertools import chain

import pyarrow as pa

from features.columns.side_table import SideTable, stored_key_column
from features.config.source import JoinSpec
from features.engine.tables.input_table import InputTable
from features.io.splits import FileSplit, InputFile
from features.runtime.errors import RecmillError, excerpt


def snapshot_before(day: date, files: Sequence[InputFile]) -> list[InputFile]:
    """Returns a side table's files as they stood before `day` began. With {dt}, those are the latest earlier day's."""
    newest = max((file.day for file in files if file.day and file.day < day), default=None)
    return [file for file in files if file.day == newest]


def side_key_columns(join: JoinSpec) -> dict[str, str]:
    """For each part of a side table's key, maps its stored column to the name that an `InputTable` reads it by."""
    return {stored_key_column(position): f"{name} (key)" for position, name in enumerate(join.key.values())}


def stored_side_rows(join: JoinSpec, table: InputTable, rows: pa.Table, columns: Iterable[str]) -> pa.Table:
    """Returns rows of a side table as they are stored: the text of each part of the key, then `columns`."""
    for name in table.joined_to:
        table.require_usable_ids(rows, name)
    key = {stored_name: table.column(rows, name).id() for stored_name, name in side_key_columns(join).items()}
    return pa.table(key | {name: table.conform(table.column(rows, name)) for name in columns})


def load_side_table(join_number: int, join: JoinSpec, table: InputTable, max_rows: int | None = None) -> SideTable:
    """Reads a side table into memory, stopping with the chunk that reaches `max_rows`. A repeated key is an error."""
    parts: list[pa.Table] = []
    for chunk in chain.from_iterable(table.read(FileSplit.whole(file), list(table.names)) for file in table.files):
        with chunk.locate_errors():
            parts.append(stored_side_rows(join, table, chunk.table, table.types))
        if max_rows and sum(map(len, parts)) >= max_rows:
            break
    location = table.files[0].location
    if not parts:
        raise RecmillError(f"source.joins.{join_number}: {location} has no rows.")
    side_table = SideTable(list(join.key), pa.concat_tables(parts).combine_chunks())
    if key := side_table.repeated_key():
        raise RecmillError(f"source.joins.{join_number}: the key {excerpt(key)} is on several rows of {location}.")
    return side_table
