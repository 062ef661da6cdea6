"""The manifest, which commits a day, and the records in it. Field names are stored keys: see docs/store.md.

Times are microseconds since 1970. "Past" in a stored name means point-in-time.
"""

from collections.abc import Mapping
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, Field

from features.config.spec_diff import differing_keys, model_input_spec, spec_on_day, without_zch_settings
from features.operators.encoding import FittedValues
from features.store.versioned import Versioned
from features.zch.layout import Layout

# Columns that every partition has.
TIME = "__time"
ROW_ID = "__row_id"


class DataFile(BaseModel):
    """One parquet file of a partition, with its size and the rows of each of its row groups."""

    name: str
    bytes: int
    row_groups: list[int]
    labels: dict[str, str | None] = {}
    """For each outcome, the file under labels/ that has these rows' labels, once there is one."""


class ColumnRecord(BaseModel):
    """The type and statistics of one column of a partition."""

    encoding: Literal["zch_key", "zch_row", "index", "weight", "dense", "label", "raw", "time", "row_id", "pointer"]
    type: str
    missing: int
    """Rows without a value."""
    values: int
    min: int | float | None = None
    max: int | float | None = None
    sum: float | None = None
    unknown: int | None = None
    """How many values went to an out-of-vocabulary row."""
    histogram: dict[int, int] | None = None


class MapRecord(BaseModel):
    """One table's ZCH map at the end of the day, with counts of its owned rows and of the day's changes."""

    buckets: int
    bucket_rows: int
    chain: list[str]
    """Names under zch/<table>/: a snapshot, then each later day's changes. Empty once retention has taken the map."""
    fingerprint: str
    occupied: int
    admitted: int
    evicted: int

    @property
    def layout(self) -> Layout:
        """The table's shape on that day."""
        return Layout(self.buckets, self.bucket_rows)


class SideTableRecord(BaseModel):
    """The stored copy of a side table that the day was joined with."""

    key: list[str]
    columns: list[str]
    folder: str
    """Under the store's root."""
    fingerprint: str
    encoding: str = "utf-8"
    normalized: list[str] = []
    """With `encoding`, how the files were read: the columns that were among `source.normalize_ids`."""


class CatalogueRecord(BaseModel):
    """Where the day's item counts are. `item` is the feature that identifies an item."""

    item: str
    columns: list[str]
    """The raw columns that are kept of each item's last event, beginning with the id."""
    name: str
    """Under catalogue/<item>/."""
    items: list[int]
    """How many items each part has. A part without any has no file."""


class EventChange(BaseModel):
    """The commit that last changed a day's events, for one point-in-time feature."""

    day: date
    serial: int
    until: int
    """The latest time of an event that it may have added or taken away."""


class PointInTimeRecord(BaseModel):
    """One point-in-time feature's state at the end of the day, and what `staleness` needs to know of it."""

    chain: list[str]
    """Names under past/<feature>/: a snapshot, then each later day's events."""
    fingerprint: str
    """A digest of the definitions that decide what the events are."""
    events: str | None = None
    """A digest of the day's own events, if it has any."""
    latest: int | None = None
    """The time of the latest of those events."""
    reach: int | None = -(2**63)
    """The earliest time that the day's rows look at, if it has rows."""
    change: EventChange | None = None
    lacks: EventChange | None = None
    """The change with the latest event, among those that the state of the day before did not include."""
    so_far: str | None = None
    """For a timeline, whose rows only point to their events: a digest of those of this day and all before."""
    withdrawn: bool = False
    """The day's events are left out, as it was found bad. So it has the chain of the day before."""


class OutcomeRecord(BaseModel):
    """The outcomes that came with the day, and how far its own rows' labels have been filled in."""

    name: str
    """Under outcomes/<outcome>/."""
    events: list[int]
    """How many events each part has. A part without any has no file."""
    duplicates: int
    digest: str
    input: str
    """The fingerprint of the table's files."""
    input_bytes: int | None = None
    """The size of those files."""
    delay: int
    """From a row's time until its window closes, in microseconds."""
    through: date | None = None
    """The rows whose windows close by this day have their labels."""
    basis: str = ""
    """A digest of all that the labels were made from."""

    @property
    def count(self) -> int:
        """The outcomes that came with the day, without duplicates."""
        return sum(self.events) - self.duplicates


class BuilderRecord(BaseModel):
    """The pipeline that built a day."""

    name: str
    file: str
    """The pipeline file's name, without its folder."""
    source: str
    """A digest of where its events are."""


class JobRecord(BaseModel):
    """The job that committed a day, with what a later job needs to resume its request."""

    id: str = ""
    builder: BuilderRecord | None = None
    serial: int = 0
    """Rises with every day that is committed to the store."""
    request: str = ""
    """A digest of the days asked for and the pipeline."""
    rebuild: Literal["", "rebuild", "refit"] = ""
    began: int = 0
    """The first serial of the request, which is an earlier job's if this one resumed a rebuild."""
    ended_with: int | None = None
    """If the request was done with this day, how many days the store then had."""


class FitEntry(BaseModel):
    """The fitted values of one table's owner."""

    basis: str
    """A digest of the definitions that it was fitted for."""
    values: FittedValues
    serial: int = 0
    """The store's serial when the job that fitted it began."""


class FitRecord(Versioned):
    """A file under fitted/: the values that were fitted on the days from `start` to `end`."""

    number: int
    start: date
    end: date
    features: dict[str, FitEntry]

    @property
    def values(self) -> dict[str, FittedValues]:
        """The fitted values by feature."""
        return {name: entry.values for name, entry in self.features.items()}


def manifest_name(number: int) -> str:
    """Returns the file name of a day's nth manifest. The one with the highest number counts."""
    return f"_manifest-{number:06d}.json"


class Manifest(Versioned):
    """The record that commits one day of the store. Format 1 has no outcomes."""

    format_version: int = 2

    day: date
    number: int
    rows: int
    source_rows: int
    """The day's rows before `where`."""
    files: list[DataFile]
    columns: dict[str, ColumnRecord]
    maps: dict[str, MapRecord]
    sides: list[SideTableRecord]
    past: dict[str, PointInTimeRecord]
    fit: str | None
    """A name under fitted/."""
    fit_fingerprints: dict[str, str]
    rejected: int
    reject_files: list[str]
    spec: dict[str, Any]
    """The `data_spec` of the pipeline that built the day."""
    spec_fingerprint: str
    input_fingerprint: str
    content_fingerprint: str
    """A digest of the rows' values, whichever files and maps hold them."""
    nulls: dict[str, int] = Field({})
    """For each feature, the rows that had no value before its default."""
    own_input: tuple[str, int] | None = None
    """The fingerprint and size of just those files that have rows of the day."""
    catalogue: CatalogueRecord | None = None
    outcomes: dict[str, OutcomeRecord] = Field({})
    duplicates: int = 0
    job: JobRecord = JobRecord()
    expired_rows: int | None = None
    """Once retention has taken the day's rows, how many there were."""

    @property
    def file_name(self) -> str:
        """Its name in the day's partition folder."""
        return manifest_name(self.number)

    @property
    def built_rows(self) -> int:
        """The rows that the day was built with, even if retention has taken them since."""
        return self.expired_rows or self.rows

    def changed_keys(self, spec: Mapping[str, Any]) -> list[str]:
        """Returns the keys at which a pipeline's data spec would give the day other values. ZCH settings would not."""
        return differing_keys(without_zch_settings(self.spec), without_zch_settings(spec_on_day(spec, self.day)))

    def input_spec_for(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the day's own spec and fits for the features and labels of `inputs`, a model's input spec."""
        fits = {name: digest for name, digest in self.fit_fingerprints.items() if name in inputs["features"]}
        return model_input_spec(self.spec, inputs["features"], inputs["labels"]) | {"fit": fits}

    def mismatched_inputs(self, inputs: Mapping[str, Any]) -> list[str]:
        """Returns the keys of a model's input spec for which the day was built with another definition, or none."""
        return differing_keys(self.input_spec_for(inputs), spec_on_day(inputs, self.day))
