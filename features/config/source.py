"""The `source:` section of a pipeline file: where events and side tables are, and which rows to take.

docs/pipeline.md describes each key.
"""

from datetime import date
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from features.columns.days import expand_day_ranges
from features.columns.times import TimeFormat, TimeZone
from features.io.file_layout import FileLayout
from features.io.formats.registry import input_formats
from features.runtime.errors import did_you_mean
from features.runtime.sections import Day, Names, PathOrUri, Section


class InputTableSpec(FileLayout):
    """A table to read: files at `path`, a catalog `table`, or another Spark data source with its `options`."""

    path: PathOrUri | None = None
    table: str | None = None
    options: dict[str, str | int | float | bool] | None = None

    @model_validator(mode="after")
    def _check_location_and_format(self) -> Self:
        if self.path and self.table:
            raise ValueError("give either path or table, not both.")
        if not (self.path or self.table or self.options):
            raise ValueError("path is required (or table, for a catalog table).")
        if self.format is not None and self.options is None and self.format not in input_formats():
            raise ValueError(
                f'unknown format "{self.format}". {did_you_mean(self.format, input_formats(), "formats")} '
                "For another Spark data source, add `options: {}`."
            )
        if self.by_hour and not self.by_folder:
            raise ValueError("a path with {hour} needs {dt} too.")
        if self.read_by_spark:
            if unused := self.model_fields_set & {"delimiter", "quote", "columns", "encoding", "multiline"}:
                raise ValueError(f"with table or options, Spark reads the data: move {min(unused)} into options.")
            if self.by_folder:
                *others, last = input_formats()
                formats = f"{', '.join(others)} and {last}"
                raise ValueError(f"{{dt}} works with {formats} files, without options. Use time instead.")
        return self

    @property
    def read_by_spark(self) -> bool:
        """Whether Spark's own reader is used in place of recmill's."""
        return self.table is not None or self.options is not None

    @property
    def by_folder(self) -> bool:
        """Whether the path has {dt}, so that a file's path gives its day."""
        return "{dt}" in (self.path or "")

    @property
    def by_hour(self) -> bool:
        """Whether the path has {hour}."""
        return "{hour}" in (self.path or "")

    def data_spec(self) -> dict[str, Any]:
        """The settings that decide the values read, as a manifest stores them. A change in them forces a rebuild."""
        locations = ("path", "table", "options")  # data may move, and options may hold passwords
        others = ("normalize_ids", "exact_ids", "multiline", "joins", "max_rejects", "gaps", "sample")
        return self.definition(*locations, *others)


class KeyedTableSpec(InputTableSpec):
    """A table whose rows are matched to events by a key."""

    key: dict[str, str] = Field(min_length=1)
    """Maps each key column of the events to the column of this table that it must equal."""

    @field_validator("key", mode="before")
    @classmethod
    def _names_as_pairs(cls, key: Any) -> Any:
        names = [key] if isinstance(key, str) else key
        return {str(name): name for name in names} if isinstance(names, list) else names


class JoinSpec(KeyedTableSpec):
    """An entry of `source.joins`: a side table that is left-joined to the events."""

    prefix: str = ""
    since: Day | None = None
    """The first day whose events are joined."""

    @model_validator(mode="after")
    def _refuse_hourly_path(self) -> Self:
        if self.by_hour:
            raise ValueError("a side table has a snapshot a day, so its path takes no {hour}.")
        return self


class SampleSpec(Section):
    """`source.sample`: keeps all rows of a `share` of the ids in the column `by`, and a share of the negatives."""

    by: str | None = None
    share: float = Field(1, gt=0, le=1)
    negatives: float = Field(1, gt=0, le=1)
    """The share of negative rows to keep. The trainer drops the others, so counts and evaluation have every row."""

    @model_validator(mode="after")
    def _require_column_with_share(self) -> Self:
        keeps_all = self.by is None and self.share == 1
        if not keeps_all and bool(self.by) != ("share" in self.model_fields_set):
            raise ValueError("give the column and the share of its ids together, such as {by: user, share: 0.1}.")
        return self

    @property
    def last_key(self) -> int:
        """The highest hashed key that is sampled. So a larger share includes all the ids of a smaller one."""
        return int(self.share * 2**63) - 1


class SourceSpec(InputTableSpec):
    """The `source:` section: the table of events, and how its rows are read and filtered."""

    time: str | None = None
    time_format: TimeFormat | None = None
    timezone: TimeZone = "UTC"
    where: str | None = None
    samples: str | None = None
    """The name of a stub feature. Only rows where it is over 0 are stored, but all rows count as events."""
    sample: SampleSpec | None = None
    keep: Names = Field([])
    """Raw columns to store beside the features."""
    normalize_ids: Names = Field([])
    """Columns whose ids are trimmed, lose a float's `.0` and take Unicode's NFC. Lists printed as text are parsed."""
    exact_ids: Names = Field([])
    """Columns whose text is taken as the id unchanged, even if it looks damaged."""
    joins: list[JoinSpec] = Field([])
    max_rejects: float = Field(0, ge=0, lt=1)
    """The share of a day's rows that may be bad, and go to the store's rejects instead of failing the job."""
    gaps: frozenset[Day] = frozenset()
    """Days that are known to have no events."""

    @model_validator(mode="after")
    def _ids_are_read_one_way(self) -> Self:
        if both := set(self.normalize_ids) & set(self.exact_ids):
            raise ValueError(f'"{min(both)}" is in both normalize_ids and exact_ids.')
        return self

    @field_validator("gaps", mode="before")
    @classmethod
    def _expand_gaps(cls, gaps: Any) -> Any:
        if gaps is None:
            return []
        return expand_day_ranges(gaps if isinstance(gaps, list | frozenset) else [gaps])

    @field_validator("joins")
    @classmethod
    def _later_joins_last(cls, joins: list[JoinSpec]) -> list[JoinSpec]:
        first_days = [join.since or date.min for join in joins]
        if first_days != sorted(first_days):
            raise ValueError("put a join with `since` after those that begin earlier.")
        return joins
