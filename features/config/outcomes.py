"""The `outcomes:` section: events of other tables that become the labels of earlier rows, once a window has closed."""

import json
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from features.columns.times import TimeFormat
from features.config.source import KeyedTableSpec
from features.config.spec_diff import OUTCOME_PREFIX
from features.operators.point_in_time.windows import duration_to_micros
from features.runtime.sections import Names
from features.sql.evaluation import parse_for_arrow
from features.sql.expression import Expression

Duration = Annotated[str, Field(pattern=r"^\d{1,5}[smhd]$")]


def outcome_key_column(name: str) -> str:
    """Returns the partition column with the key by which rows are matched to the outcome `name`."""
    return f"{name}__on"


class OutcomeSpec(KeyedTableSpec):
    """One entry of `outcomes:`, such as a table of purchases."""

    time: str
    time_format: TimeFormat | None = None
    arrived: str | None = None
    """The column that says when an outcome was logged, if that can be later than its `time`."""
    window: Duration
    """How long after a row an outcome is still attributed to it."""
    grace: Duration = "0s"
    """How much longer to wait for outcomes that are logged late."""
    touch: Literal["last", "first"] = "last"
    """If several rows have the outcome's key, whether the last or the first of them gets the outcome."""
    where: str | None = None
    value: str | None = None
    unique: Names = Field([])
    parts: int = Field(4, gt=0, le=100_000)

    @model_validator(mode="after")
    def _check_window_and_filter(self) -> Self:
        if self.window_micros == 0 or self.delay > duration_to_micros("366d"):
            raise ValueError("window must be over 0, and with grace at most 366d.")
        if self.where:
            parse_for_arrow(self.where, "where")
        return self

    @cached_property
    def filter(self) -> Expression | None:
        """`where`, parsed."""
        return parse_for_arrow(self.where, "where") if self.where else None

    @property
    def window_micros(self) -> int:
        """`window` in microseconds."""
        return duration_to_micros(self.window)

    @property
    def delay(self) -> int:
        """The microseconds from a row's time until its label is known: `window` plus `grace`."""
        return self.window_micros + duration_to_micros(self.grace)

    @property
    def label_definition(self) -> str:
        """The outcome's entry in `labels`: its settings as text, which changes whenever its labels would."""
        return OUTCOME_PREFIX + json.dumps(self.data_spec() | {"key": list(self.key.items())}, sort_keys=True)
