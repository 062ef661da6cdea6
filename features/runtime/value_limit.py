"""Caps how far features may expand their input, so that a small request cannot fill a server's memory.

The server sets the limit around each request. Elsewhere there is none, and the checks do nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from features.runtime.errors import RecmillError

MAX_GROUPS = 128
"""In how many ways the rows of a limited request may differ, in their fields or their kinds of value."""
_max_values = ContextVar[int | None]("max_values", default=None)


class TooManyValues(RecmillError):
    """A request would take more memory or time than the server allows."""


@contextmanager
def limit_values(max_values: int) -> Iterator[None]:
    """Within the block, and in this thread only, the checks below raise `TooManyValues`."""
    token = _max_values.set(max_values)
    try:
        yield
    finally:
        _max_values.reset(token)


def check_value_count(count: int, subject: str) -> None:
    """Raises TooManyValues if `count` is over the limit. Call it before allocating that many values.

    `subject` says in the error what would make them, such as "column tags".
    """
    limit = _max_values.get()
    if limit is not None and count > limit:
        raise TooManyValues(f"{subject} would make {count:,} values over these rows, and the limit is {limit:,}.")


def check_group_count(count: int) -> None:
    """Limits the groups of differently typed rows in a request, as each costs a whole pass over the features."""
    if _max_values.get() is not None and count > MAX_GROUPS:
        raise TooManyValues(
            f"The rows differ in {count:,} ways, in their fields or their kinds of value. The limit is {MAX_GROUPS}."
        )
