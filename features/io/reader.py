"""The one place that reads users' files, on Spark's executors and in `recmill predict` alike."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from features.columns.values import replace_with_null, to_plain_array
from features.io.chunk import FileChunk, Format, get_column, normalize_column_name, with_parent_maps
from features.io.formats.columnar import ColumnarFile
from features.io.formats.csv import DelimitedFile
from features.io.formats.json import JsonFile
from features.io.listing import FileSplit, InputFile
from features.io.source_spec import FileLayout
from features.io.text import TextFile
from features.runtime.errors import RecmillError, did_you_mean


def match_column(name: str, available: Sequence[str]) -> str | None:
    """The column that `name` means: the very same, or else one that differs only in case and spaces."""
    found = [column for column in available if column == name]
    found = found or [column for column in available if normalize_column_name(column) == normalize_column_name(name)]
    if len(found) > 1:
        raise RecmillError(f'there are {len(found)} columns named "{name}". Rename all but one.')
    return found[0] if found else None


def pick_columns(
    table: pa.Table, users: Mapping[str, str], null_values: Mapping[str, list[str]] | None = None
) -> pa.Table:
    """The columns in `users`, under those names. `users` says who needs each, for the error if one is absent."""
    picked = {}
    for name, user in users.items():
        column = to_plain_array(get_column(table, require_column(name, with_parent_maps(table.schema).names, user)))
        picked[name] = replace_with_null(column, null_values[name]) if null_values and null_values.get(name) else column
    return pa.table(picked) if picked else table.select([])


def require_column(name: str, available: Sequence[str], user: str) -> str:
    if found := match_column(name, available):
        return found
    raise RecmillError(f'there is no column "{name}", which {user} needs. {did_you_mean(name, available, "columns")}')


class FileReader:
    """An open file. `wanted` helps to find a CSV file's header. Unless `strict`, the layout is only a hint.

    If `tolerant`, a record that cannot be cut into columns is noted in its chunk, and is not an error.
    """

    def __init__(
        self, file: InputFile, layout: FileLayout, wanted: Collection[str], strict: bool = True, tolerant: bool = False
    ) -> None:
        self.file, self.layout = file, layout
        self.format = "data"
        with self._named():
            found = _format_of(file, layout)
            if strict and layout.format not in (None, found) and {found, layout.format} != {"csv", "json"}:
                raise RecmillError(
                    f"{file.location} is not a {layout.format} file: it looks like {found}. Check format."
                )
            self.format = layout.format if strict and layout.format else found
            self._open: Format
            if self.format == "csv":
                self._open = DelimitedFile(file, layout, wanted, strict, tolerant)
            elif self.format == "json":
                self._open = JsonFile(file, layout if strict else FileLayout(encoding=layout.encoding), tolerant)
            else:
                self._open = ColumnarFile(file, self.format == "orc")
        self.schema = with_parent_maps(self._open.schema) if self.format != "csv" else self._open.schema

    @property
    def decimal(self) -> str | None:
        """The layout's decimal mark, unless this is a file of another kind, which would not share it."""
        delimiter = self._open.dialect.delimiter if isinstance(self._open, DelimitedFile) else None
        return self.layout.decimal if delimiter and (delimiter != "," or self.layout.delimiter == ",") else None

    def read(self, split: FileSplit, users: Mapping[str, str]) -> Iterator[FileChunk]:
        """The columns in `users`, with missing values as nulls."""
        try:
            # A JSON key may be absent from the records first looked at, and from a whole file.
            known = [*self.schema.names, *(name for name in users if match_column(name, self.schema.names) is None)]
            available = known if self.format == "json" else self.schema.names
            columns = list(dict.fromkeys(require_column(name, available, user) for name, user in users.items()))
        except RecmillError as error:
            raise RecmillError(f"{self.file.location}: {error}") from None
        for chunk in self.read_raw(split, columns):
            nulls = None if self.format == "csv" else dict.fromkeys(users, self.layout.null_values)
            yield replace(chunk, table=pick_columns(chunk.table, users, nulls))

    def read_raw(self, split: FileSplit, columns: Sequence[str] | None) -> Iterator[FileChunk]:
        """Some or all columns, under the file's own names."""
        with self._named():
            yield from self._open.read(split, columns)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise RecmillError(f"{self.file.location} cannot be read as {self.format}: {str(error).strip()}") from None


def _format_of(file: InputFile, layout: FileLayout) -> str:
    """By content, as the names of logs say little."""
    with file.location.open() as stream:
        magic = stream.read(5)
    if magic.startswith(b"PAR1") or file.name.endswith(".parquet"):
        return "parquet"
    if magic.startswith(b"ORC") and not magic[3:].decode("latin-1").isprintable():
        return "orc"
    return "json" if TextFile(file, layout.encoding).sample.lstrip().startswith((b"{", b"[")) else "csv"
