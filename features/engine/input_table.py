"""Opens the events and their side tables, and finds the table that holds each column."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import Ragged, is_list, to_mask
from features.columns.side_table import SideTable, stored_key_column
from features.columns.values import as_text, to_plain_array
from features.config.id_columns import IdColumn, require_usable_id_column, with_normalized_ids
from features.config.pipeline import DataPipeline
from features.config.source import FileLayout, InputTableSpec, JoinSpec
from features.engine.id_spellings import IdSpellings, require_one_spelling
from features.io.chunk import FileChunk
from features.io.reader import FileReader, match_column, require_column
from features.io.splits import FileSplit, InputFile, split_files
from features.runtime.errors import BadValues, RecmillError, excerpt

SPELLING_ROWS = 2_000


@dataclass(frozen=True)
class InputTable:
    """A table's files, and the columns that the pipeline takes from them."""

    layout: FileLayout
    files: list[InputFile]
    header: list[str]
    """Names to know a CSV file's header by."""
    names: dict[str, str]
    """From the pipeline's name for a column to the table's."""
    types: dict[str, pa.DataType]
    users: dict[str, str]
    tolerant: bool
    ids: Mapping[str, IdColumn] = field(default_factory=dict)
    """Those of `names` that hold ids."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """For each of `names` that is a part of a side table's key, the column that it is joined to."""
    spellings: Mapping[str, Sequence[IdSpellings]] = field(default_factory=dict)
    """By the pipeline's column, samples of its ids in the files that hold them."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def splits(self) -> list[FileSplit]:
        return split_files(self.files)

    def for_tasks(self) -> "InputTable":
        """Without the list of files, which a task that is given its split has no use for."""
        return replace(self, files=[])

    def read(self, split: FileSplit, columns: Sequence[str]) -> Iterator[FileChunk]:
        users = {self.names[name]: self.users[name] for name in columns}
        for chunk in FileReader(split.file, self.layout, self.header, tolerant=self.tolerant).read(split, users):
            table = pa.table({name: chunk.table[self.names[name]] for name in columns})
            chunk = replace(chunk, table=with_normalized_ids(table, self.ids))
            for name in (name for name in columns if name in self.ids):
                joined_to = self.keys.get(name, name)
                require_one_spelling(chunk, name, joined_to, self.ids[name], self.spellings.get(joined_to, ()))
            yield chunk
        now = split.file.location.info()
        if (now.size, now.mtime_ns or 0) != (split.file.size, split.file.modified):
            raise RecmillError(f"{split.file.location} changed while it was being read. Run again once it is complete.")

    def column(self, table: pa.Table, name: str) -> Column:
        return Column.of(table, name, self.layout.decimal)

    def require_usable_ids(self, table: pa.Table, name: str) -> None:
        if name in self.ids:
            require_usable_id_column(Column(self.keys.get(name, name), to_plain_array(table[name])))

    def place_of(self, joined: Column, error: BadValues) -> str:
        """Describes an error in a column that was joined from this side table, by the file and line that caused it."""
        bad = joined.holding(joined.array.take(error.rows))
        newest_first = sorted(self.files, key=lambda file: file.day or date.min, reverse=True)
        # Only text and numbers can be compared.
        for file in newest_first if not pa.types.is_nested(Ragged.leaves(bad.array).values.type) else ():
            for chunk in self.read(FileSplit.whole(file), [joined.name]):
                cells = self.column(chunk.table, joined.name).text(",")
                if len(rows := np.flatnonzero(to_mask(pc.equal(cells, bad.text(",")[0])))):
                    every = np.flatnonzero(to_mask(pc.is_in(cells, bad.text(","))))
                    found = BadValues(error.subject, error.problem, every, len(cells), error.example, error.fix)
                    return f"{file.location}, {found.describe(chunk.where(rows[0]))}"
        return f"{newest_first[0].location}, {error.subject}: some {error.problem}. {error.fix}"

    def conform(self, column: Column) -> pa.Array:
        """A column in the type that Spark was told of, which is that of the first file."""
        try:
            array = _cast(column.array, self.types[column.name])
        except pa.ArrowException:
            raise RecmillError(
                f"column {column.name} holds {column.array.type} here, but {self.types[column.name]} in the first "
                "file. Build these days in separate runs, or give the column one type."
            ) from None
        # To Spark, NaN is a number above all others.
        return pc.if_else(pc.is_nan(array), None, array) if array.type == pa.float64() else array


def open_tables(
    pipeline: DataPipeline, files: Sequence[list[InputFile]], listed: Mapping[str, list[InputFile]] | None = None
) -> tuple[InputTable, list[InputTable]]:
    """Checks every column against the first file of each table. `files` has the events', then each join's.

    `listed` has all files of `source` and of each `outcomes.<name>`, with whose ids these files' must agree.
    """
    users, joins = pipeline.column_users(), pipeline.source.joins
    specs: list[InputTableSpec] = [pipeline.source, *joins]
    layouts = [
        FileLayout(null_values=spec.null_values, decimal=spec.decimal) if spec.read_by_spark else spec for spec in specs
    ]
    tolerant = [pipeline.source.max_rejects > 0, *(False for _ in joins)]
    prefixes = ["", *(join.prefix for join in joins)]
    keys: list[list[str]] = [[], *(list(join.key.values()) for join in joins)]
    headers = [
        [*key, *(name.removeprefix(prefix) for name in users)] for key, prefix in zip(keys, prefixes, strict=True)
    ]
    samples = [own[0] for own in files]
    if pipeline.beginnings and samples[0].day is None:  # the older files may lack what began later
        samples[0] = max(files[0], key=lambda file: (file.modified, file.name))
    schemas = [FileReader(samples[n], layouts[n], headers[n], tolerant=tolerant[n]).schema for n in range(len(specs))]

    offers = [_offer(n, prefixes[n], keys[n], schemas[n], samples[n], users) for n in range(len(specs))]
    offered, names = [own for own, _ in offers], [own for _, own in offers]

    for name, user in users.items():
        holders = [table for table, own in enumerate(names) if name in own]
        if len(holders) > 1:
            places = " and ".join(str(samples[table].location) for table in holders[:2])
            raise RecmillError(f'{user}: column "{name}" is in both {places}. Give the join a `prefix`.')
        # A join's key must come from the events or an earlier join, and the time from the events.
        last = min([n for n, join in enumerate(joins) if name in join.key] + [len(joins)])
        last = 0 if name == pipeline.source.time else last
        if not holders or holders[0] > last:
            try:
                require_column(name, [column for own in offered[: last + 1] for column in own], user)
            except RecmillError as error:
                origin = pipeline.source.table or samples[0].location
                raise RecmillError(f"{origin}: {error}{_header_hint(layouts[0], names[0])}") from None

    sources = [
        _source(pipeline, n, layouts[n], files[n], headers[n], names[n], schemas[n], tolerant[n])
        for n in range(len(specs))
    ]
    spellings = _sample_spellings(pipeline, sources, listed or {})
    events, *sides = (replace(source, spellings=spellings) for source in sources)
    return events, sides


def _sample_spellings(
    pipeline: DataPipeline, sources: Sequence[InputTable], listed: Mapping[str, list[InputFile]]
) -> dict[str, list[IdSpellings]]:
    """From the first rows of each table, and of the events' file that comes before those to be read."""
    events, ids = sources[0], pipeline.id_columns()
    first = events.files[0]
    earlier = [
        file
        for file in listed.get("source", [])
        if (file.day or date.min, file.name) < (first.day or date.min, first.name)
    ]
    samples = [(source, source.files[0]) for source in sources] + [(events, file) for file in earlier[-1:]]
    for name, spec in pipeline.outcomes.items():
        keys = {column: ids[column] for column in spec.key if column in ids}
        outcome = InputTable(
            FileLayout() if spec.read_by_spark else spec, [], list(spec.key.values()), spec.key, {}, {}, True, keys
        )
        samples += [(outcome, file) for file in listed.get(f"outcomes.{name}", [])[-1:]]

    found: dict[str, list[IdSpellings]] = {}
    for source, file in samples:
        with suppress(RecmillError):  # a fault is reported when the file's own rows are wanted
            reader = FileReader(file, source.layout, source.header, tolerant=True)
            names = [name for name, column in source.ids.items() if not column.normalize]
            names = [name for name in names if match_column(source.names[name], reader.schema.names)]
            chunks = reader.read(FileSplit.whole(file), {source.names[name]: "" for name in names})
            if not names or (chunk := next(chunks, None)) is None:
                continue
            for name in names:
                values = to_plain_array(chunk.table[source.names[name]][:SPELLING_ROWS])
                sample = IdSpellings.of(str(file.location), values, source.ids[name])
                found.setdefault(source.keys.get(name, name), []).append(sample)
    return found


def _offer(
    table: int, prefix: str, key: list[str], schema: pa.Schema, sample: InputFile, users: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """A table's columns but for its key, and its own name for each of them that is used. The events are table 0."""
    try:
        own_key = [require_column(name, schema.names, f"source.joins.{table - 1}.key") for name in key]
        offered = [prefix + name for name in schema.names if name not in own_key]
        return offered, {name: own.removeprefix(prefix) for name in users if (own := match_column(name, offered))}
    except RecmillError as error:
        raise RecmillError(f"{sample.location}: {error}") from None


def _source(
    pipeline: DataPipeline,
    table: int,
    layout: FileLayout,
    files: list[InputFile],
    header: list[str],
    names: dict[str, str],
    schema: pa.Schema,
    tolerant: bool,
) -> InputTable:
    types = {name: _portable(schema.field(own).type) for name, own in names.items()}
    join = pipeline.source.joins[table - 1] if table else None
    own_key = dict(zip(side_key_columns(join).values(), join.key.values(), strict=True)) if join else {}
    users = pipeline.column_users() | dict.fromkeys(own_key, f"source.joins.{table - 1}.key")
    keys, ids = dict(zip(own_key, join.key if join else (), strict=True)), pipeline.id_columns()
    ids = {name: ids[keys.get(name, name)] for name in names | own_key if keys.get(name, name) in ids}
    return InputTable(layout, files, header, names | own_key, types, users, tolerant, ids, keys)


def _header_hint(layout: FileLayout, found: Mapping[str, str]) -> str:
    return "" if found or layout.columns else " If the file has no header, list its columns in source.columns."


def _portable(kind: pa.DataType) -> pa.DataType:
    """The widest type of its family, among those that Spark has."""
    if is_list(kind):
        return pa.list_(_portable(kind.value_type))
    kind = to_plain_array(pa.nulls(0, kind)).type
    if pa.types.is_integer(kind):
        return pa.decimal128(20, 0) if kind == pa.uint64() else pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    return pa.float64() if pa.types.is_floating(kind) else kind


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_list(kind):
        cells = Column("", array).cells()
        return Ragged(_cast(cells.values, kind.value_type), cells.lengths, True).to_arrow()
    return as_text(array) if kind == pa.string() else array.cast(kind, safe=not pa.types.is_timestamp(array.type))


def side_key_columns(join: JoinSpec) -> dict[str, str]:
    """For each part of a side table's key, its stored column and the name that a `Source` reads it by."""
    return {stored_key_column(position): f"{name} (key)" for position, name in enumerate(join.key.values())}


def stored_side_rows(join: JoinSpec, side: InputTable, table: pa.Table, columns: Iterable[str]) -> pa.Table:
    """Rows of a side table as they are stored: the text of the key, then `columns`."""
    for name in side.keys:
        side.require_usable_ids(table, name)
    keys = {alias: side.column(table, name).id() for alias, name in side_key_columns(join).items()}
    return pa.table(keys | {name: side.conform(side.column(table, name)) for name in columns})


def open_side_table(pipeline: DataPipeline, number: int, files: list[InputFile]) -> InputTable:
    """One join's table, without the events. It gives every column of the pipeline's that it has."""
    join, users = pipeline.source.joins[number], pipeline.column_users()
    header = [*join.key.values(), *(name.removeprefix(join.prefix) for name in users)]
    schema = FileReader(files[0], join, header).schema
    names = _offer(number + 1, join.prefix, list(join.key.values()), schema, files[0], users)[1]
    return _source(pipeline, number + 1, join, files, header, names, schema, False)


def load_side_table(number: int, join: JoinSpec, side: InputTable, most_rows: int | None = None) -> SideTable:
    """In this process's memory."""
    tables = list[pa.Table]()
    for chunk in (chunk for file in side.files for chunk in side.read(FileSplit.whole(file), list(side.names))):
        with chunk.blame():
            tables.append(stored_side_rows(join, side, chunk.table, side.types))
        if most_rows and sum(map(len, tables)) >= most_rows:
            break
    if not tables:
        raise RecmillError(f"source.joins.{number}: {side.files[0].location} has no rows.")
    table = SideTable(list(join.key), pa.concat_tables(tables).combine_chunks())
    if key := table.repeated_key():
        raise RecmillError(
            f"source.joins.{number}: the key {excerpt(key)} is on several rows of {side.files[0].location}."
        )
    return table


def snapshot_before(day: date, files: Sequence[InputFile]) -> list[InputFile]:
    """A side table's files as they stood before `day` began: with {dt}, those of the newest day before it."""
    newest = max((file.day for file in files if file.day and file.day < day), default=None)
    return [file for file in files if file.day == newest]
