"""The results that a part of the check yields. It imports no library, so a report is written whatever is missing."""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    """One row of the report. A `detail` of several lines, such as a traceback, is also shown in full."""

    status: Literal["passed", "failed", "measured", "skipped"]
    name: str
    detail: str


def check_errors(name: str, errors: dict[str, float], tolerance: float) -> CheckResult:
    """Returns a result that has passed if every error is within the tolerance, which NaN is not."""
    passed = all(error <= tolerance for error in errors.values())
    listed = ", ".join(f"{quantity} {error:.1e}" for quantity, error in errors.items())
    return CheckResult("passed" if passed else "failed", name, f"{listed} (limit {tolerance:g})")


def catching_errors(name: str, results: Iterable[CheckResult]) -> Iterator[CheckResult]:
    """Yields the results. If producing them raises, the traceback becomes a last, failed result."""
    try:
        yield from results
    except Exception:
        yield CheckResult("failed", name, traceback.format_exc(-8))
