"""Errors in raw rows that the server answers in its own words, by row and field."""

from collections.abc import Iterable

from features.runtime.errors import RecmillError, did_you_mean


class MissingColumn(RecmillError):
    """Rows lack the column `name`. `fix` says what to do, where a null would not do in the column's place."""

    def __init__(self, name: str, needed_by: str, fix: str = "") -> None:
        super().__init__(f'there is no column "{name}", which {needed_by} needs. {fix}'.rstrip())
        self.name, self.needed_by, self.fix = name, needed_by, fix

    def with_suggestion(self, available: Iterable[str]) -> RecmillError:
        """Returns the error with the most similar of the `available` columns added, unless it has a `fix`."""
        return RecmillError(str(self) if self.fix else f"{self} {did_you_mean(self.name, available, 'columns')}")


class BadContext(RecmillError):
    """The fault lies in the context, which all of a request's rows share, and not in any one row."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"context: {cause}")
        self.cause = cause
