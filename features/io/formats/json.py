"""JSON: a record on each line, or one array of records."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from features.columns.ragged import is_list
from features.columns.values import DEFAULT_SEPARATOR, EXACT_FLOAT_LIMIT
from features.io.chunk import FileChunk, flatten_structs, get_column
from features.io.formats.json_stream import JsonStream, LongRecord
from features.io.listing import FileSplit, InputFile
from features.io.source_spec import FileLayout
from features.io.text import LONGEST_RECORD, NOT_UTF8, TextFile, require_short_line
from features.runtime.errors import RecmillError

CHUNK_RECORDS = 65_536


class JsonFile:
    """JSON has no column types: one chunk may give a column as integers, and the next as text."""

    def __init__(self, file: InputFile, layout: FileLayout, tolerant: bool) -> None:
        self.location, self.text, self.tolerant = file.location, TextFile(file, layout.encoding), tolerant
        # Records that span lines can only be told apart by parsing the file from its start.
        self._by_line = (
            not layout.multiline
            and b"}\r{" not in self.text.sample
            and bool(re.match(rb"\s*(\{[^\n]*\}\s*(\n|$)|\{[^\n]{4096}|$)", self.text.sample))
        )
        first = next(self._tables(FileSplit.whole(file)), None)
        fields = {field.name: _as_text(field.type) for field in first.table.schema} if first else {}
        self.schema = pa.schema(dict.fromkeys(layout.columns or (), pa.string()) | fields)

    def read(self, split: FileSplit, columns: Sequence[str] | None) -> Iterator[FileChunk]:
        if columns is None:
            yield from self._tables(split)
            return
        for chunk in self._tables(split):
            table, rows = chunk.table, len(chunk.positions)
            picked = {name: get_column(table, name) if len(table) == rows else pa.nulls(rows) for name in columns}
            yield replace(chunk, table=pa.table(picked or {"0": pa.nulls(rows)}))

    def _tables(self, split: FileSplit) -> Iterator[FileChunk]:
        if not self._by_line:
            found, first = self._document(self.text.blocks(split, whole=True)), 0
            while records := list(islice(found, CHUNK_RECORDS)):
                positions, first = first + np.arange(len(records)), first + len(records)
                yield FileChunk(self._table(records), self.location, positions, lambda n: f"record {n + 1:,}")
            return

        place, line = self.text.line_namer(split), 0
        for block in _whole_lines(self.text.blocks(split)):
            require_short_line(block, self.location, place, line)
            lines = block.split(b"\n")
            filled = np.flatnonzero([bool(text.strip()) for text in lines])
            if len(filled):
                table = _quickly(block)
                if table is not None and len(table) == len(filled):
                    yield FileChunk(table, self.location, line + filled, place)
                else:
                    yield self._slowly({line + int(n): lines[n] for n in filled}, place)
            line += len(lines) - 1

    def _slowly(self, lines: dict[int, bytes], place: Callable[[int], str]) -> FileChunk:
        records, broken = {}, []
        for line, text in lines.items():
            try:
                records[line] = json.loads(text.decode("utf-8-sig"))
            except (ValueError, RecursionError) as error:
                if not self.tolerant:
                    raise RecmillError(f"{self.location}, {place(line)}: {_reason(error)}") from None
                broken.append((line, _reason(error), text.decode(errors="replace")))
        return FileChunk(
            self._table(list(records.values())), self.location, np.array(list(records), int), place, broken
        )

    def _document(self, blocks: Iterator[bytes]) -> Iterator[Any]:
        stream = JsonStream(codecs.iterdecode(blocks, "utf-8"))
        try:
            yield from stream
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno + stream.lines:,}" if isinstance(error, json.JSONDecodeError) else ""
            raise RecmillError(f"{self.location}{line}: {_reason(error)}") from None

    def _table(self, records: list[Any]) -> pa.Table:
        if not all(isinstance(record, dict) for record in records):
            raise RecmillError(f'{self.location}: each JSON record must be an object, such as {{"user": 7}}.')
        return records_to_table(records)


def records_to_table(records: list[Any]) -> pa.Table:
    return pa.table(_columns(records, ""))


Kinds = dict[str, set[pa.DataType]]


def collect_column_types(tables: Iterable[pa.Table]) -> Kinds:
    """The types that each column has in chunks of JSON."""
    kinds: Kinds = {}
    for field in (field for table in tables for field in table.schema):
        kinds.setdefault(field.name, set()).update({field.type} - {pa.null()})
    return kinds


def cast_to_common_types(table: pa.Table, kinds: Kinds) -> pa.Table:
    """One of those chunks with the schema of them all. A column whose type varies among them becomes text."""
    columns = {}
    for name, found in kinds.items():
        column = table[name] if name in table.column_names else pa.nulls(len(table))
        if len(found) > 1:
            columns[name] = pa.array(map(json_text, column.to_pylist()), pa.string())
        else:
            columns[name] = column.cast(next(iter(found), pa.null()))
    return pa.table(columns)


def _reason(error: ValueError | RecursionError) -> str:
    if isinstance(error, LongRecord):
        return error.msg
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} (character {error.colno})."
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply."
    return NOT_UTF8 if isinstance(error, UnicodeError) else "a JSON number has too many digits."


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that end with a line. One that has too long a line comes as it is, for the caller to refuse."""
    held = next(blocks, b"")
    for block in blocks:
        lines, newline, rest = held.rpartition(b"\n")
        if len(rest) > LONGEST_RECORD:
            yield from (lines + newline, rest.replace(b"\r", b" "))
            return
        yield lines + newline
        held = rest + block
    yield held


def _as_text(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_as_text(kind.value_type)) if is_list(kind) else kind if pa.types.is_nested(kind) else pa.string()


def _quickly(block: bytes) -> pa.Table | None:
    """Arrow's parser, unless it refuses the lines or would round an id."""
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    try:
        table = arrow_json.read_json(io.BytesIO(block), options)
        # Arrow takes text that looks like a time for one, and would not give the same text back.
        schema = pa.schema([field.with_type(_untimed(field.type)) for field in table.schema])
        if schema != table.schema:
            table = arrow_json.read_json(io.BytesIO(block), options, arrow_json.ParseOptions(explicit_schema=schema))
        table.validate(full=True)
    except pa.ArrowException:
        return None
    table = flatten_structs(table)
    for column in table.columns:
        while is_list(column.type):
            column = pc.list_flatten(column)
        if pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= EXACT_FLOAT_LIMIT:
            return None
    return table


def _untimed(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_untimed(field.type)) for field in kind])
    return (
        pa.list_(_untimed(kind.value_type)) if is_list(kind) else pa.string() if pa.types.is_timestamp(kind) else kind
    )


def _columns(records: list[Any], prefix: str) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for key in dict.fromkeys(key for record in records if record for key in record):
        values = [record.get(key) if record else None for record in records]
        kinds = {type(value) for value in values} - {type(None)}
        if kinds == {dict}:
            columns |= _columns(values, f"{prefix}{key}.") or {prefix + key: pa.nulls(len(values))}
        else:
            columns[prefix + key] = _array(values, kinds)
    return columns


def _array(values: list[Any], kinds: set[type]) -> pa.Array:
    """Values of one type keep it. Mixed ones become text, which is exact for ids and numbers alike."""
    try:
        if len(kinds) <= 1 or kinds == {int, float}:
            return pa.array(values)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array(map(json_text, values), pa.string())


def json_text(value: Any) -> str | None:
    if isinstance(value, list):
        return DEFAULT_SEPARATOR.join(json_text(item) or "" for item in value)
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOAT_LIMIT:
        return str(int(value))
    return value if value is None or isinstance(value, str) else None if value != value else json.dumps(value)
