"""CSV and its kin. Every column is read as text, so that ids stay exact."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from features.io.chunk import FileChunk, normalize_column_name
from features.io.formats.csv_escapes import with_doubled_quotes
from features.io.listing import FileSplit, InputFile
from features.io.source_spec import CSV_NULLS, FileLayout
from features.io.text import LONGEST_RECORD, NOT_UTF8, SAMPLE_BYTES, TextFile, require_short_line
from features.runtime.compiled import compiled
from features.runtime.errors import RecmillError, excerpt

DELIMITERS = (",", "\t", ";", "|", "::")
HEADER_WITHIN_LINES = 30
STAND_IN = "\x1f"
"""For a delimiter of several characters, which Arrow does not take."""
REPLACED = "\ufffd"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    names: list[str]
    skipped_lines: int
    padded: bool = False
    """Whether spaces follow the delimiters, as in `a, b, c`."""


def sniff(sample: bytes, layout: FileLayout, wanted: Collection[str], strict: bool) -> Dialect:
    """Finds the header, below any title, as the line that holds the most wanted names.

    Unless `strict`, the layout is that of another file, and only a hint.
    """
    lines = re.split(r"\r\n|\r|\n", sample.decode(errors="replace"), maxsplit=HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]
    given = [layout.delimiter] if layout.delimiter else []
    known = {normalize_column_name(name) for name in (*wanted, *(layout.columns or ()))}
    options = []
    for delimiter in given if given and strict else [*given, *DELIMITERS]:
        quote = "" if len(delimiter.encode()) > 1 else '"' if layout.quote is None else layout.quote
        for number, line in enumerate(lines):
            names = _fields(line, delimiter, quote)
            if any(name.strip() for name in names):
                padded = len(names) > 1 and all(name.startswith(" ") for name in line.split(delimiter)[1:])
                options.append(Dialect(delimiter, quote, [name.strip() for name in names], number + 1, padded))
    if not options:
        return Dialect(",", '"', layout.columns or list(wanted), 0)

    if not known:  # nothing to know the header by, so it is the first line of the shape that most lines have
        shapes = Counter((option.delimiter, len(option.names)) for option in options if len(option.names) > 1)
        best = max(shapes, key=lambda shape: (shapes[shape], shape[1]), default=None)
        shaped = [option for option in options if best in (None, (option.delimiter, len(option.names)))]
        # A title is padded to that shape with empty cells, and is followed by a line with twice as many filled.
        filled = [sum(map(bool, option.names)) for option in shaped]
        return next(option for option, count in zip(shaped, filled, strict=True) if 2 * count > max(filled))

    def matches(option: Dialect) -> int:
        return len(known & set(map(normalize_column_name, option.names)))

    header = max(options, key=lambda option: (matches(option), -option.skipped_lines, len(option.names)))
    if layout.columns is None or (not strict and matches(header) == len(header.names) > 1):
        return header
    if matches(header) > len(layout.columns) / 2 or (not strict and matches(header) >= len(wanted)):
        return header
    count = len(layout.columns)
    first = max(options, key=lambda option: (len(option.names) == count, -option.skipped_lines, len(option.names)))
    return Dialect(first.delimiter, first.quote, layout.columns, 0, first.padded)


def headerless_layout(file: InputFile, encoding: str) -> FileLayout | None:
    """If a file's first row holds numbers, as a header does not, a layout that numbers its columns."""
    dialect = sniff(TextFile(file, encoding).sample, FileLayout(), (), True)
    if not any(re.fullmatch(r"[-+]?\d[\d.,:-]*", name) for name in dialect.names):
        return None
    columns = [f"c{n + 1}" for n in range(len(dialect.names))]
    return FileLayout(delimiter=dialect.delimiter, columns=columns, encoding=encoding)


def _fields(line: str, delimiter: str, quote: str) -> list[str]:
    if not quote:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return line.split(delimiter)


class DelimitedFile:
    def __init__(
        self, file: InputFile, layout: FileLayout, wanted: Collection[str], strict: bool, tolerant: bool
    ) -> None:
        self.location, self.text = file.location, TextFile(file, layout.encoding)
        self.dialect = sniff(self.text.sample, layout, wanted, strict)
        self.tolerant = tolerant
        self.nulls = [*CSV_NULLS, *layout.null_values]
        self.schema = pa.schema([(name, pa.string()) for name in self.dialect.names])
        self._wide = len(self.dialect.delimiter.encode()) > 1
        self._delimiter = STAND_IN if self._wide else self.dialect.delimiter
        above = self.text.sample.splitlines(keepends=True)[: self.dialect.skipped_lines]
        self._header_bytes = sum(map(len, above))
        if above:
            self._require_sound_header(above[-1], f"{self.location}, line {len(above)}")
        self._multiline = layout.multiline
        self._whole = layout.multiline or b"\n" not in self.text.sample or self._scan(self.text.sample, False)[4]

    def _require_sound_header(self, header: bytes, place: str) -> None:
        if self._header_bytes >= SAMPLE_BYTES and not header.endswith((b"\n", b"\r")):
            raise RecmillError(
                f"{place} is longer than {SAMPLE_BYTES // 2**10} KB, so it cannot be a header. Give each row a line "
                "of its own. If the file has no header, list its columns in `columns`."
            )
        try:
            header.decode()
        except UnicodeError:
            raise RecmillError(f"{place} is {NOT_UTF8}") from None

    def read(self, split: FileSplit, columns: Sequence[str] | None) -> Iterator[FileChunk]:
        place = self.text.line_namer(split)
        line, rest = self.dialect.skipped_lines if split.start == 0 else 0, b""
        blocks = self.text.blocks(split, self._whole, self._header_bytes)
        block = next(blocks, None)
        while block is not None:
            following = next(blocks, None)
            text = rest + block
            require_short_line(text, self.location, place, line)
            if following is not None and b"\n" not in block and b"\r" not in block and len(text) <= LONGEST_RECORD:
                rest, block = text, following
                continue
            records, rest, starts, line_count, spanning = self._scan(text, following is None)
            if spanning and not self._multiline and (first := self._swallower(text, starts, line_count)) is not None:
                raise RecmillError(
                    f"{self.location}, {place(line + first)}: a quoted value takes in lines that each look like a row. "
                    'If quotes are plain characters here, set `quote: ""`; if not, set `multiline: true`.'
                )
            if len(starts):
                yield self._parse(records, FileChunk(pa.table({}), self.location, line + starts, place), columns)
            line, block = line + line_count, following
            if rest and (block is None or len(rest) > LONGEST_RECORD):
                raise RecmillError(
                    f"{self.location}, {place(line)}: a quote is opened and not closed. If values hold line breaks, "
                    'set `multiline: true`. If quotes are plain characters here, set `quote: ""`.'
                )

    def _swallower(self, text: bytes, starts: np.ndarray, line_count: int) -> int | None:
        """A stray quote, closed by another further down, makes one valid record of several rows. Gives its line."""
        lines, marks, sizes = text.splitlines(), len(self.dialect.names) - 1, np.diff(starts, append=line_count)
        for first, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
            counts = [line.count(self.dialect.delimiter.encode()) for line in lines[first : first + size] if line]
            if (
                marks
                and len(counts) > 1
                and set(counts) == {marks}
                and lines[first].count(self.dialect.quote.encode()) % 2
            ):
                return int(first)
        return None

    def _scan(self, block: bytes, last: bool) -> tuple[pa.Buffer, bytes, np.ndarray, int, bool]:
        """Whole records, the bytes left over, each record's line, the lines used, and whether a value spans lines."""
        if self._wide:
            block = block.replace(self.dialect.delimiter.encode(), STAND_IN.encode())
        block = block + b"\n" if last else block
        block = with_doubled_quotes(block, self._delimiter, self.dialect.quote, len(self.dialect.names))
        data = np.frombuffer(bytearray(block), np.uint8)
        quote = ord(self.dialect.quote) if self.dialect.quote and self.dialect.quote.encode() in block else -1
        end, starts, lines, spanning = _records(data, ord(self._delimiter), quote, self.dialect.padded, last)
        return pa.py_buffer(data[:end]), data[end:].tobytes(), starts, lines, spanning

    def _parse(self, records: pa.Buffer, raw: FileChunk, columns: Sequence[str] | None) -> FileChunk:
        names = self.dialect.names
        # A delimiter at the end of each line makes a column without a name.
        positions = [n for n, name in enumerate(names) if name] if columns is None else map(names.index, columns)
        numbers = list(map(str, positions)) or ["0"]
        broken = []

        def note(row: arrow_csv.InvalidRow) -> str:
            broken.append(row)
            return "skip"

        # Bytes that are not UTF-8 matter only in a column that is read. Arrow cannot report a line that has any.
        undecodable = not _is_utf8(records)
        if undecodable:
            records = pa.py_buffer(records.to_pybytes().decode(errors="replace").encode())
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(records),
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(len(names)))), use_threads=False, block_size=records.size + 1
                ),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char=self.dialect.quote or False,
                    newlines_in_values=True,
                    invalid_row_handler=note,
                ),
                arrow_csv.ConvertOptions(
                    include_columns=list(dict.fromkeys(numbers)),
                    column_types=dict.fromkeys(numbers, pa.string()),
                    check_utf8=False,
                    null_values=self.nulls,
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            raise RecmillError(f"{self.location} cannot be read as CSV: {excerpt(error)}") from None
        if broken and undecodable and REPLACED in broken[0].text and not self.tolerant:
            raise RecmillError(f"{self.location}, {raw.where(broken[0].number - 1)} is {NOT_UTF8}")
        if broken:
            raw = self._without(broken, raw)
        for number in numbers if undecodable else ():
            if (row := pc.index(pc.match_substring(table[number], REPLACED), True).as_py()) >= 0:
                raise RecmillError(f"{self.location}, {raw.where(row)}: column {names[int(number)]} is {NOT_UTF8}")
        texts = [self._trimmed(table[number].combine_chunks()) for number in numbers]
        return replace(raw, table=pa.table(texts, [names[int(number)] for number in numbers]))

    def _without(self, rows: list[arrow_csv.InvalidRow], raw: FileChunk) -> FileChunk:
        broken = [
            (
                int(raw.positions[row.number - 1]),
                f"{row.actual_columns} values where there are {row.expected_columns} columns",
                row.text.replace(STAND_IN, self.dialect.delimiter),
            )
            for row in rows
        ]
        if not self.tolerant:
            position, fault, text = broken[0]
            raise RecmillError(
                f"{self.location}, {raw.place(position)}: {fault}: {excerpt(text)}. "
                f"Mend the line, or check delimiter (now {excerpt(self.dialect.delimiter)}) and columns."
            )
        return replace(raw, positions=np.delete(raw.positions, [row.number - 1 for row in rows]), broken=broken)

    def _trimmed(self, text: pa.Array) -> pa.Array:
        if self.dialect.padded:
            text = pc.ascii_trim(text, " ")
            text = pc.if_else(pc.is_in(text, pa.array(self.nulls)), None, text)
        return text


def _is_utf8(data: pa.Buffer) -> bool:
    offsets = pa.py_buffer(np.array([0, data.size], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, data]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


@compiled
def _records(
    data: np.ndarray, delimiter: int, quote: int, padded: bool, last: bool
) -> tuple[int, np.ndarray, int, bool]:
    """Finds where records end, as Arrow's parser will, and turns rows of bare delimiters into empty lines."""
    starts = np.empty(((data == 10) | (data == 13)).sum(), np.int64)
    count = end = line = first_line = field = 0
    inside = filled = spanning = False
    closed = -2
    for at in range(len(data) - (not last)):  # the last byte may be the CR of a CRLF
        byte = data[at]
        if filled and quote < 0 and byte > 13:  # nothing matters now but the end of the line
            continue
        if byte == 10 or (byte == 13 and data[at + 1] != 10):
            line += 1
            spanning |= inside
            if not inside:
                if filled:
                    starts[count] = first_line
                    count += 1
                else:
                    data[end:at] = 10
                end, field, first_line, filled = at + 1, at + 1, line, False
        elif byte == quote:
            if inside:
                inside, closed = False, at
            elif at == field or at == closed + 1:
                inside = True
            elif padded and (data[field:at] == 32).all():  # Arrow wants the quote first; the spaces are trimmed later
                data[field], data[at], inside = quote, 32, True
        elif byte == delimiter and not inside:
            field = at + 1
        elif byte != 32 and byte != 13 and byte != 26:
            filled = True
    return end, starts[:count], first_line, spanning
