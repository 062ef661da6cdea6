"""The `source:` section: where events and side tables are, and how to read them."""

import codecs
import zoneinfo
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from features.runtime.errors import did_you_mean
from features.runtime.sections import Day, Names, PathOrUri, Section

FILE_FORMATS = ("csv", "json", "parquet", "orc")
CSV_NULLS = ("", "\\N", "NULL", "null")


def _known_zone(zone: str) -> str:
    try:
        zoneinfo.ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{zone}" is not a time zone. Use a name such as UTC or Asia/Shanghai.') from None
    return zone


def _known_time_format(pattern: str) -> str:
    if pattern not in ("s", "ms", "us", "ns") and "%" not in pattern:
        raise ValueError("expected s, ms, us, ns, or a strptime pattern such as %d/%m/%Y %H:%M.")
    return pattern


def expand_day_ranges(given: Iterable[Any]) -> list[date]:
    """From days and ranges of them."""
    days = list[date]()
    for gap in given:
        try:
            first, *rest = (date.fromisoformat(end.strip()) for end in str(gap).split("..", 1))
        except ValueError:
            raise ValueError(f'"{gap}" is not a day or a range. Write 2025-03-01, or 2025-03-01..2025-03-07.') from None
        if rest and rest[0] < first:
            raise ValueError(f'"{gap}" ends before it begins.')
        days += [first + timedelta(n) for n in range((max([first, *rest]) - first).days + 1)]
    return days


TimeZone = Annotated[str, AfterValidator(_known_zone)]
TimeFormat = Annotated[str, AfterValidator(_known_time_format)]


class FileLayout(Section):
    """How the bytes of a file become columns."""

    format: str | None = None
    delimiter: str | None = Field(None, min_length=1)
    quote: str | None = Field(None, max_length=1)
    columns: list[str] | None = Field(None, min_length=1)
    encoding: str = "utf-8"
    multiline: bool = False
    decimal: Literal[".", ","] | None = None
    null_values: Names = Field([])

    @field_validator("delimiter")
    @classmethod
    def _tab(cls, delimiter: str | None) -> str | None:
        return "\t" if delimiter in ("\\t", "tab") else delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f'"{encoding}" is not an encoding. Usual ones are utf-8, utf-16 and cp1252.') from None

    @field_validator("columns")
    @classmethod
    def _distinct(cls, columns: list[str] | None) -> list[str] | None:
        if columns and len(set(columns)) < len(columns):
            raise ValueError("a name is given twice.")
        return columns


class InputTableSpec(FileLayout):
    path: PathOrUri | None = None
    table: str | None = None
    options: dict[str, str | int | float | bool] | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.table:
            raise ValueError("give either path or table, not both.")
        if not (self.path or self.table or self.options):
            raise ValueError("path is required (or table, for a catalog table).")
        if self.format not in (None, *FILE_FORMATS) and self.options is None:
            raise ValueError(
                f'unknown format "{self.format}". {did_you_mean(str(self.format), FILE_FORMATS, "formats")} '
                "For another Spark data source, add `options: {}`."
            )
        if self.by_hour and not self.by_folder:
            raise ValueError("a path with {hour} needs {dt} too.")
        if self.read_by_spark:
            if unused := self.model_fields_set & {"delimiter", "quote", "columns", "encoding", "multiline"}:
                raise ValueError(f"with table or options, Spark reads the data: move {min(unused)} into options.")
            if self.by_folder:
                raise ValueError("{dt} works with csv, json, parquet and orc files, without options. Use time instead.")
        return self

    @property
    def read_by_spark(self) -> bool:
        return self.table is not None or self.options is not None

    @property
    def by_folder(self) -> bool:
        return "{dt}" in (self.path or "")

    @property
    def by_hour(self) -> bool:
        return "{hour}" in (self.path or "")

    def meaning(self) -> dict[str, Any]:
        """What decides the values read. Places are left out: data may move, and options may hold passwords."""
        places, ids = ("path", "table", "options"), ("normalize_ids", "exact_ids")
        return self.definition(*places, *ids, "multiline", "joins", "max_rejects", "gaps", "sample")


class KeyedTableSpec(InputTableSpec):
    key: dict[str, str] = Field(min_length=1)
    """The events' columns, each with this table's column that it must equal."""

    @field_validator("key", mode="before")
    @classmethod
    def _pairs(cls, key: Any) -> Any:
        names = [key] if isinstance(key, str) else key
        return {str(name): name for name in names} if isinstance(names, list) else names


class JoinSpec(KeyedTableSpec):
    prefix: str = ""
    since: Day | None = None

    @model_validator(mode="after")
    def _daily(self) -> Self:
        if self.by_hour:
            raise ValueError("a side table has a snapshot a day, so its path takes no {hour}.")
        return self


class SampleSpec(Section):
    by: str | None = None
    share: float = Field(1, gt=0, le=1)
    negatives: float = Field(1, gt=0, le=1)
    """The trainer thins them, so that counts and evaluation have every row."""

    @model_validator(mode="after")
    def _both(self) -> Self:
        if bool(self.by) != ("share" in self.model_fields_set) and not (self.by is None and self.share == 1):
            raise ValueError("give the column and the share of its ids together, such as {by: user, share: 0.1}.")
        return self

    @property
    def last_key(self) -> int:
        """An id is kept if its key is no higher. So a larger share has all the ids of a smaller one."""
        return int(self.share * 2**63) - 1


class SourceSpec(InputTableSpec):
    time: str | None = None
    time_format: TimeFormat | None = None
    timezone: TimeZone = "UTC"
    where: str | None = None
    samples: str | None = None
    """A stub. Only rows for which it is over 0 are stored, though all count as events."""
    sample: SampleSpec | None = None
    keep: Names = Field([])
    normalize_ids: Names = Field([])
    """Columns whose ids lose surrounding spaces and a float's `.0`, take Unicode's NFC, and may be printed lists."""
    exact_ids: Names = Field([])
    """Columns whose ids are their text, however it looks."""
    joins: list[JoinSpec] = Field([])
    max_rejects: float = Field(0, ge=0, lt=1)
    gaps: frozenset[Day] = frozenset()

    @model_validator(mode="after")
    def _ids_are_read_one_way(self) -> Self:
        if both := set(self.normalize_ids) & set(self.exact_ids):
            raise ValueError(f'"{min(both)}" is in both normalize_ids and exact_ids.')
        return self

    @field_validator("gaps", mode="before")
    @classmethod
    def _ranges_spelt_out(cls, gaps: Any) -> Any:
        return expand_day_ranges(gaps if isinstance(gaps, list | frozenset) else [] if gaps is None else [gaps])

    @field_validator("joins")
    @classmethod
    def _later_joins_last(cls, joins: list[JoinSpec]) -> list[JoinSpec]:
        if (days := [join.since or date.min for join in joins]) != sorted(days):
            raise ValueError("put a join with `since` after those that begin earlier.")
        return joins
