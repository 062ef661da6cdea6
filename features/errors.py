"""Errors that a user can mend, as opposed to faults in recmill."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a slip in the pipeline file is reported before numpy has loaded
    import numpy as np


class RecmillError(Exception):
    """A mistake in the pipeline file, the data or the installation. The text names the cause and the fix."""


class Stopped(RecmillError):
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
        first = place if self.example is None else f"{quoted(self.example)}, {place}"
        return f"{self.subject}: {len(self.rows):,} of {self.total:,} {self.problem} (first: {first}). {self.fix}"


def quoted(value: object) -> str:
    """A value from a user's data, short and safe to print."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)[:61])
    return f'"{text[:60]}…"' if len(text) > 60 else f'"{text}"'


def nearest(word: str, known: Iterable[str], plural: str) -> str:
    """A sentence that suggests the known name closest to a wrong one, or else lists them."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f'Did you mean "{names[close[0]]}"?'
    listed = [quoted(name)[1:-1] for name in names.values()]
    return f"The {plural} are: {', '.join(listed[:30])}{', …' if len(listed) > 30 else ''}."
