"""Numbers of bytes, as people write and read them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from features.runtime.errors import RecmillError

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_SPELLINGS = {name.lower(): size for name, size in UNITS.items()} | {
    spelling: base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for spelling, base in ((letter, 1024), (f"{letter}b", 1000))
}


def size_text(size: int) -> str:
    unit = max((name for name, own in UNITS.items() if own <= size), key=UNITS.__getitem__, default="B")
    return f"{size} B" if unit == "B" else f"{size / UNITS[unit]:.1f} {unit}"


def _memory(given: str | float) -> int:
    """A bare number is in GiB, as a GPU's memory is usually stated."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*(?:e-?\d\d?)?|\.\d+) *([a-z]*)", str(given).strip().lower())
    if not match or (match[2] or "gib") not in _SPELLINGS:
        raise RecmillError(f'--memory: "{given}" is not a size. Give GiB for each device, such as 80,40,40, or 512MiB.')
    return int(Fraction(match[1]) * _SPELLINGS[match[2] or "gib"])


def parse_memory_sizes(given: str | Sequence[str | float]) -> list[int]:
    return [_memory(each) for each in (given.split(",") if isinstance(given, str) else given)]
