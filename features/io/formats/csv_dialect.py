"""Works out how a CSV file is written: its delimiter, its header line, and how it escapes quotes.

`csv.Sniffer` would not do: it knows neither delimiters of several characters nor titles above the header.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from features.columns.names import normalize_column_name
from features.io.formats.base import ReadOptions

DELIMITERS = (",", "\t", ";", "|", "::")
MAX_HEADER_LINE = 30
"""How many of a file's first lines are searched for its header."""


@dataclass(frozen=True)
class CsvDialect:
    """How one CSV file is written, with the `names` of its columns."""

    delimiter: str
    quote: str
    """Empty if values are not quoted."""
    names: list[str]
    header_lines: int
    """The lines before the first row: the header and any title above it."""
    padded: bool = False
    """Whether spaces follow the delimiters, as in `a, b, c`."""


def sniff_dialect(sample: bytes, options: ReadOptions) -> CsvDialect:
    """Tries each delimiter on each of the first lines, and takes the line with most expected names as the header."""
    columns = options.layout.columns
    candidates = list(_candidate_headers(sample, options))
    if not candidates:
        return CsvDialect(",", '"', columns or list(options.column_names), header_lines=0)
    expected = {normalize_column_name(name) for name in (*options.column_names, *(columns or ()))}
    if not expected:
        return _header_by_shape(candidates)

    def count_expected(candidate: CsvDialect) -> int:
        return len(expected & set(map(normalize_column_name, candidate.names)))

    header = max(candidates, key=lambda line: (count_expected(line), -line.header_lines, len(line.names)))
    matches = count_expected(header)
    # `columns` is for a file without a header, but the file may have one all the same.
    if columns is None or matches > len(columns) / 2:
        return header
    if not options.strict and (matches == len(header.names) > 1 or matches >= len(options.column_names)):
        return header
    first_row = max(candidates, key=lambda line: (len(line.names) == len(columns), -line.header_lines, len(line.names)))
    return replace(first_row, names=columns, header_lines=0)


def _candidate_headers(sample: bytes, options: ReadOptions) -> Iterator[CsvDialect]:
    layout = options.layout
    lines = re.split(r"\r\n|\r|\n", sample.decode(errors="replace"), maxsplit=MAX_HEADER_LINE)[:MAX_HEADER_LINE]
    delimiters = list(DELIMITERS)
    if layout.delimiter:
        delimiters = [layout.delimiter] if options.strict else [layout.delimiter, *DELIMITERS]
    for delimiter in delimiters:
        quote = '"' if layout.quote is None else layout.quote
        if len(delimiter.encode()) > 1:
            quote = ""
        for number, line in enumerate(lines, start=1):
            names = [name.strip() for name in _split_line(line, delimiter, quote)]
            if any(names):
                padded = len(names) > 1 and all(name.startswith(" ") for name in line.split(delimiter)[1:])
                yield CsvDialect(delimiter, quote, names, number, padded)


def _split_line(line: str, delimiter: str, quote: str) -> list[str]:
    if not quote:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return line.split(delimiter)


def _header_by_shape(candidates: list[CsvDialect]) -> CsvDialect:
    """Picks the header when no names are expected: the first line with the commonest delimiter and column count."""
    shapes = Counter((line.delimiter, len(line.names)) for line in candidates if len(line.names) > 1)
    if shapes:
        usual_shape = max(shapes, key=lambda shape: (shapes[shape], shape[1]))
        candidates = [line for line in candidates if (line.delimiter, len(line.names)) == usual_shape]
    # A spreadsheet pads a title to that width with empty cells, so a line that is half empty is passed over.
    filled_cells = [sum(map(bool, line.names)) for line in candidates]
    return next(line for line, filled in zip(candidates, filled_cells, strict=True) if 2 * filled > max(filled_cells))


def double_escaped_quotes(block: bytes, delimiter: str, quote: str, column_count: int) -> bytes:
    r"""Rewrites Spark's `\"` as RFC 4180's `""`, in each whole record that is well formed only if backslashes escape.

    So `"C:\"` stays as it is. Arrow's `escape_char` would apply to every record alike.
    """
    if not quote or b"\\" not in block or f"\\{quote}".encode() not in block:
        return block
    escaped_record, escaped_field = _escape_regexes(delimiter, quote, column_count)
    quote_byte = quote.encode()

    def rewrite_field(field: re.Match[bytes]) -> bytes:
        escape = rb"\\([\\%s])" % re.escape(quote_byte)
        return re.sub(escape, lambda match: match[1].replace(quote_byte, quote_byte * 2), field[0])

    return escaped_record.sub(lambda record: escaped_field.sub(rewrite_field, record[0]), block)


@cache
def _escape_regexes(delimiter: str, quote: str, column_count: int) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Returns regexes for a record that needs backslash escapes, and for a quoted field within such a record."""
    delimiter = re.escape(delimiter)
    quote = re.escape(quote)
    with_doubled_quotes = f"{quote}(?:[^{quote}]++|{quote}{quote})*+{quote}"
    with_backslashes = rf"{quote}(?:[^{quote}\\]++|\\.)*+{quote}"

    def record(quoted_field: str) -> str:
        field = rf"(?: *{quoted_field}|(?! *{quote})[^{delimiter}\r\n]*+)"
        return rf"{field}(?:{delimiter}{field}){{{column_count - 1}}}(?=[\r\n])"

    flags = re.MULTILINE | re.DOTALL
    return (
        re.compile(f"^(?!{record(with_doubled_quotes)}){record(with_backslashes)}".encode(), flags),
        re.compile(rf"(?:\A|(?<={delimiter})) *{with_backslashes}".encode(), flags),
    )
