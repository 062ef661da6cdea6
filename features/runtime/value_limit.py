"""A cap on how many values a step may make of few, so that a small request cannot fill a server's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from features.runtime.errors import RecmillError

MOST_GROUPS = 128
_MOST = ContextVar[int | None]("most_values", default=None)


class TooManyValues(RecmillError):
    pass


@contextmanager
def limit_values(values: int) -> Iterator[None]:
    token = _MOST.set(values)
    try:
        yield
    finally:
        _MOST.reset(token)


def check_group_count(count: int) -> None:
    """Each group of rows costs a whole pass over the features."""
    if _MOST.get() is not None and count > MOST_GROUPS:
        raise TooManyValues(
            f"The rows differ in {count:,} ways, in their fields or their kinds of value. The limit is {MOST_GROUPS}."
        )


def check_value_count(values: int, subject: str) -> None:
    if (most := _MOST.get()) is not None and values > most:
        raise TooManyValues(f"{subject} would make {values:,} values over these rows, and the limit is {most:,}.")
