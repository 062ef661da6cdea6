"""Formats and parses sizes in bytes."""

import re
from collections.abc import Sequence
from fractions import Fraction

from pydantic import ByteSize

from features.runtime.errors import RecmillError

_BYTES_PER_UNIT = {"": 2**30, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def size_text(size: int) -> str:
    """Formats a number of bytes, such as "512 B" or "1.5 GiB"."""
    return ByteSize(size).human_readable(separator=" ")


def parse_memory_sizes(option: str | Sequence[str | float]) -> list[int]:
    """The bytes for each device, from a `--memory` option such as "80,40,512MiB". A bare number is in GiB."""
    sizes = option.split(",") if isinstance(option, str) else option
    return [_parse_size(size) for size in sizes]


def _parse_size(size: str | float) -> int:
    # ByteSize's parser ignores text that follows a size, and does not know "40G".
    match = re.fullmatch(r"(\d{1,15}\.?\d*(?:e-?\d\d?)?|\.\d+) *([a-z]*)", str(size).strip().lower())
    if not match or match[2] not in _BYTES_PER_UNIT:
        raise RecmillError(f'--memory: "{size}" is not a size. Give GiB for each device, such as 80,40,40, or 512MiB.')
    return int(Fraction(match[1]) * _BYTES_PER_UNIT[match[2]])
