"""What a part of the check reports. This imports no library, so a report can be written whatever is missing."""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["passed", "failed", "measured", "skipped"]
    name: str
    detail: str


def compared(name: str, errors: dict[str, float], tolerance: float) -> Finding:
    """It passes if every error is within the tolerance, which NaN is not."""
    passed = all(error <= tolerance for error in errors.values())
    listed = ", ".join(f"{what} {error:.1e}" for what, error in errors.items())
    return Finding("passed" if passed else "failed", name, f"{listed} (limit {tolerance:g})")


def guarded(name: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """An exception becomes a last, failed finding."""
    try:
        yield from findings
    except Exception:
        yield Finding("failed", name, traceback.format_exc(-8))
