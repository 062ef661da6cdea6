r"""CSV as Spark writes it, with `\"` for a quote within a quoted value, where RFC 4180 has `""`."""

import re
from functools import cache


def with_doubled_quotes(block: bytes, delimiter: str, quote: str, columns: int) -> bytes:
    r"""Rewrites each whole record that is well formed only if backslashes escape. So `"C:\"` stays as it is."""
    if not quote or b"\\" not in block or f"\\{quote}".encode() not in block:
        return block
    escaped_record, escaped_field = _patterns(delimiter, quote, columns)
    mark = quote.encode()

    def field(match: re.Match[bytes]) -> bytes:
        return re.sub(rb"\\([\\%s])" % re.escape(mark), lambda pair: pair[1].replace(mark, mark * 2), match[0])

    return escaped_record.sub(lambda record: escaped_field.sub(field, record[0]), block)


@cache
def _patterns(delimiter: str, quote: str, columns: int) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    d, q = re.escape(delimiter), re.escape(quote)
    doubled, escaped = f"{q}(?:[^{q}]++|{q}{q})*+{q}", rf"{q}(?:[^{q}\\]++|\\.)*+{q}"

    def record(quoted: str) -> str:
        field = rf"(?: *{quoted}|(?! *{q})[^{d}\r\n]*+)"
        return rf"{field}(?:{d}{field}){{{columns - 1}}}(?=[\r\n])"

    flags = re.MULTILINE | re.DOTALL
    return (
        re.compile(f"^(?!{record(doubled)}){record(escaped)}".encode(), flags),
        re.compile(rf"(?:\A|(?<={d})) *{escaped}".encode(), flags),
    )
