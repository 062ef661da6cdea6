"""Errors that a user can mend, as opposed to faults in recmill."""

import difflib
import re
import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING

from features.runtime.redaction import redact

if TYPE_CHECKING:  # a slip in the pipeline file is reported before numpy has loaded
    import numpy as np

# Control characters but for tab and newline, and those that turn the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class RecmillError(Exception):
    """A mistake in the pipeline file, the data or the installation. The text names the cause and the fix."""

    def __str__(self) -> str:
        return sanitize(super().__str__())


class JobStopped(RecmillError):
    """The job was asked to stop, and has saved its work."""


class BadValues(RecmillError):
    """Some rows of one column cannot be used. The caller knows which file they came from, and adds that."""

    def __init__(self, subject: str, problem: str, rows: "np.ndarray", total: int, example: object, fix: str) -> None:
        self.subject, self.problem, self.fix = subject, problem, fix
        self.rows, self.total, self.example = rows, total, example
        super().__init__(self.describe(f"row {rows[0] + 1}"))

    def among(self, places: "np.ndarray", total: int) -> "BadValues":
        """The same, where its rows are those at `places` among others."""
        return BadValues(self.subject, self.problem, places[self.rows], total, self.example, self.fix)

    def describe(self, place: str) -> str:
        first = place if self.example is None else f"{excerpt(self.example)}, {place}"
        return f"{self.subject}: {len(self.rows):,} of {self.total:,} {self.problem} (first: {first}). {self.fix}"


def sanitize(text: str) -> str:
    """Text as a terminal or a log may have it: without secrets, and with control characters spelt out."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], redact(text))


def print_error(error: object) -> None:
    print(sanitize(f"Error: {error}"), file=sys.stderr, flush=True)


def print_traceback() -> None:
    """Prints the exception that is being handled. A library's message may quote a URI or a user's value."""
    print(sanitize(traceback.format_exc()), end="", file=sys.stderr)


def excerpt(value: object) -> str:
    """A value from a user's data, short and safe to print."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in redact(str(value)[:1000])[:61])
    return f'"{text[:60]}…"' if len(text) > 60 else f'"{text}"'


def did_you_mean(word: str, known: Iterable[str], plural: str) -> str:
    """A sentence that suggests the known name closest to a wrong one, or else lists them."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f'Did you mean "{names[close[0]]}"?'
    listed = [excerpt(name)[1:-1] for name in names.values()]
    return f"The {plural} are: {', '.join(listed[:30])}{', …' if len(listed) > 30 else ''}."
