"""Reads a file of ids."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.config.id_columns import IdColumn
from features.config.source import FileLayout
from features.io.file_listing import list_files
from features.io.reader import FileReader, match_column
from features.io.splits import FileSplit, InputFile
from features.io.text import TextFile
from features.runtime.errors import RecmillError, excerpt


def read_ids(path: str, names: list[str], normalized: bool = False) -> pa.Array:
    """Distinct texts: one on each line, or else in the column that has one of the `names`.

    For a column that is `normalized`, both as they are spelt and normalized, as older days may have either.
    """
    found = [ids for file in list_files(path, "--ids") for ids in _ids_in(file, names)]
    if normalized:
        found += list(map(IdColumn().canonical, found))
    if not len(ids := pc.unique(pa.concat_arrays([pa.array([], pa.string()), *found]).drop_null())):
        raise RecmillError(f"--ids: {path} has no ids.")
    return ids


def _ids_in(file: InputFile, names: list[str]) -> list[pa.Array]:
    reader = FileReader(file, FileLayout(), names, strict=False)
    if column := next(filter(None, (match_column(name, reader.schema.names) for name in names)), None):
        found = []
        for chunk in reader.read(FileSplit.whole(file), {column: "--ids"}):
            with chunk.blame():
                found.append(Column.of(chunk.table, column).id())
        return found
    fix = f"Give one id on each line, or a table with a column {names[0]}."
    if reader.format != "csv":
        raise RecmillError(f"--ids: {file.location} has no column {names[0]}. {fix}")
    try:
        text = b"".join(TextFile(file, "utf-8").blocks(FileSplit.whole(file), whole=True)).decode()
    except UnicodeError:
        raise RecmillError(f"--ids: {file.location} is not UTF-8 text. Save it as UTF-8.") from None
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    for number, line in enumerate(lines, 1):
        if re.search(r'[,;\t"\0]', line):
            raise RecmillError(f"--ids: {file.location}, line {number}: {excerpt(line)} is not one plain id. {fix}")
    return [pa.array([line for line in lines if line], pa.string())]
