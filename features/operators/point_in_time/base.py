"""What point-in-time features share: each looks at the earlier events of its row's key."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from features.columns.column import Column
from features.operators.base import Feature
from features.runtime.sections import Names
from features.sql.evaluation import parse_for_arrow
from features.sql.expression import Expression

MIN_INT64 = np.iinfo(np.int64).min


class PointInTimeFeature(Feature):
    """Its `compute` is given one column: what `read` found for each row, or what the rows brought themselves.

    Events are a table of `key`, `time` and the columns of `payload`, in order of key and time.
    """

    by: Names = Field(min_length=1)
    of: str | None = None
    """An outcome, whose events it looks at in the place of the source's."""
    where: str | None = None
    refresh: Literal["daily", "event"] = "daily"
    ties: Literal["exclude", "source_order"] = "exclude"
    parts: int = Field(4, gt=0, le=100_000)
    """How many tasks share the keys."""

    longest_chain: ClassVar[int | None] = None
    """How many days its state goes without a snapshot, if not the usual."""

    @model_validator(mode="after")
    def _no_sequence_option(self) -> Self:
        if self.sequence:
            raise ValueError("sequence does not apply to a point-in-time feature. A history is one already.")
        _ = self.filter
        return self

    @cached_property
    def filter(self) -> Expression | None:
        return parse_for_arrow(self.where, "where") if self.where else None

    def compute(self, inputs: Sequence[Column]) -> Column:
        return inputs[0]

    def payload(self, inputs: Sequence[Column], rows: int) -> dict[str, pa.Array]:
        """What is kept of each event."""
        raise NotImplementedError

    def earliest(self, times: np.ndarray, day: date, zone: str) -> np.ndarray:
        """The time from which events count, for rows of `day` at `times`."""
        return np.full(len(times), MIN_INT64)

    def read(self, events: pa.Table, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        """A value for each run of events."""
        raise NotImplementedError

    def compact(self, events: pa.Table, horizon: int, zone: str) -> pa.Table:
        """Fewer events that give the same values for any row after them. All are from before `horizon`."""
        raise NotImplementedError
