"""The records of a JSON text that is not one record a line, without holding all of the text."""

import json
import re
from collections.abc import Iterator
from typing import Any

LONGEST_VALUE = 16 * 2**20
"""In characters. Parsed, a value may take 20 times that."""
_TOKEN = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class LongRecord(json.JSONDecodeError):
    pass


class JsonStream:
    """Gives each top-level value, or the items of one that is an array."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0
        self.lines = 0
        """How many came before the text that an error's `lineno` counts in."""

    def __iter__(self) -> Iterator[Any]:
        while mark := self._next_mark():
            if mark != "[":
                yield self._value()
                continue
            self._at += 1
            if self._next_mark() != "]":
                yield self._value()
                while self._next_mark() == ",":
                    self._at += 1
                    yield self._value()
            if self._next_mark() != "]":
                raise json.JSONDecodeError("Expecting ',' delimiter", self._text, self._at)
            self._at += 1

    def _next_mark(self) -> str:
        while not (found := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_on():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Any:
        self._next_mark()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                # Only a fault at the very end, or within a string, can be the text's being cut there.
                cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut and len(self._text) - self._at > LONGEST_VALUE:
                    fix = "Give each row a line of its own, or make the file one array of rows."
                    message = f"a JSON record is longer than {LONGEST_VALUE // 2**20} MB. {fix}"
                    raise LongRecord(message, self._text, self._at) from None
                if not (cut and self._read_on()):
                    raise

    def _read_on(self) -> bool:
        if (piece := next(self._pieces, None)) is None:
            return False
        self.lines += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + piece, 0
        return True
