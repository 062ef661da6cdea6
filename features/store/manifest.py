"""The record that commits a day. docs/store.md describes the format."""

import json
from collections.abc import Mapping
from datetime import date
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ValidationError

from features.config.spec_diff import differing_keys, model_input_spec, spec_on_day, without_zch_settings
from features.io.locations import Location
from features.operators.encoding import FittedValues
from features.runtime.errors import RecmillError
from features.zch.layout import Layout

TIME, ROW_ID = "__time", "__row_id"


def require_known_version(location: Location | str, version: int, newest: int) -> None:
    if version > newest:
        raise RecmillError(
            f"{location} has format version {version}, and this recmill reads up to {newest}. Upgrade recmill."
        )


class Versioned(BaseModel):
    """A stored JSON record. Its field names are the stored keys, and a key that matches no field is an error.

    The default of `format_version` is the newest format, and the only one that is written. An older record must read
    as the newest with the defaults of the fields that it lacks, so no code needs to ask which version was stored.
    """

    format_version: int = 1
    oldest_format: ClassVar[int] = 1
    advice_if_damaged: ClassVar[str] = "Restore it from a copy."

    @classmethod
    def read(cls, location: Location) -> Self:
        """Reads the record from its file."""
        return cls.decode(location.retrying(location.read), location)

    @classmethod
    def decode(cls, encoded: bytes, origin: Location | str) -> Self:
        """Parses a record, or raises if it is damaged or of an unknown format. `origin` names it in errors."""
        try:
            content = json.loads(encoded)
            version = content["format_version"]
            require_known_version(origin, version, cls.model_fields["format_version"].default)
            if version < cls.oldest_format:
                raise RecmillError(f"{origin} has format version {version}, which no release of recmill wrote.")
            cls._check_content(content)
            del content["format_version"]
            return cls.model_validate(content, extra="forbid")
        except (ValueError, KeyError, TypeError) as error:
            raise RecmillError(f"{origin} is damaged ({_describe_damage(error)}). {cls.advice_if_damaged}") from None

    @classmethod
    def _check_content(cls, content: dict[str, Any]) -> None:
        """Lets a subclass check the parsed JSON, and remove what is no field. It raises ValueError for damage."""

    def encode(self) -> bytes:
        """Returns the record as JSON."""
        return self.model_dump_json(indent=1).encode()


def _describe_damage(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error).splitlines()[0]
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f'it has the unknown key "{key}"'
    return f"{key}: {problem['msg']}"


class DataFile(BaseModel):
    name: str
    bytes: int
    row_groups: list[int]
    labels: dict[str, str | None] = {}
    """For each outcome, the file under labels/ that has these rows' labels, once there is one."""


class ColumnRecord(BaseModel):
    encoding: Literal["zch_key", "zch_row", "index", "weight", "dense", "label", "raw", "time", "row_id", "pointer"]
    type: str
    missing: int
    """Rows without a value."""
    values: int
    min: int | float | None = None
    max: int | float | None = None
    sum: float | None = None
    unknown: int | None = None
    """Values that went to an unknown row."""
    histogram: dict[int, int] | None = None


class MapRecord(BaseModel):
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
        return Layout(self.buckets, self.bucket_rows)


class SideTableRecord(BaseModel):
    key: list[str]
    columns: list[str]
    folder: str
    """Under the store's root."""
    fingerprint: str
    encoding: str = "utf-8"
    normalized: list[str] = []
    """With `encoding`, how the files were read: the columns that were among `source.normalize_ids`."""


class CatalogueRecord(BaseModel):
    """The tally of a day's own items."""

    item: str
    columns: list[str]
    """The raw ones that it has of each item's last event, beginning with the id."""
    name: str
    """Under catalogue/<item>/."""
    items: list[int]
    """In each part. One without items has no file."""


class EventChange(BaseModel):
    """The commit that last changed a day's events."""

    day: date
    serial: int
    until: int
    """The latest time of an event that it may have added or taken away."""


class PointInTimeRecord(BaseModel):
    chain: list[str]
    """Names under past/<feature>/: a snapshot, then each later day's events."""
    fingerprint: str
    """Of the definitions that decide what the events are."""
    events: str | None = None
    """A digest of the day's own events, if it has any."""
    latest: int | None = None
    reach: int | None = -(2**63)
    """The earliest time that the day's rows look at, if it has rows."""
    change: EventChange | None = None
    lacks: EventChange | None = None
    """Of the changes that the state of the day before lacked, the one with the latest event."""
    so_far: str | None = None
    """For a timeline, whose rows only point to their events: a digest of those of this day and all before."""
    withdrawn: bool = False
    """The day is set aside, and has the chain of the day before."""


class OutcomeRecord(BaseModel):
    """The outcomes that came with the day, and how far its own rows' labels have been filled in."""

    name: str
    """Under outcomes/<outcome>/."""
    events: list[int]
    """In each part. One without events has no file."""
    duplicates: int
    digest: str
    input: str
    """The fingerprint of the table's files."""
    input_bytes: int | None = None
    """Their size."""
    delay: int
    """From a row's time until its window closes, in microseconds."""
    through: date | None = None
    basis: str = ""
    """A digest of all that the labels were made from."""

    @property
    def count(self) -> int:
        return sum(self.events) - self.duplicates


class BuilderRecord(BaseModel):
    """The pipeline that built a day."""

    name: str
    file: str
    """The pipeline file's name, without its folder."""
    source: str
    """A digest of where its events are."""


class JobRecord(BaseModel):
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
    basis: str
    """A digest of the definitions that it was fitted for."""
    values: FittedValues
    serial: int = 0
    """That with which the job that fitted it began."""


class FitRecord(Versioned):
    number: int
    start: date
    end: date
    features: dict[str, FitEntry]

    @property
    def values(self) -> dict[str, FittedValues]:
        return {name: entry.values for name, entry in self.features.items()}


def manifest_name(number: int) -> str:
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
    spec_fingerprint: str
    input_fingerprint: str
    content_fingerprint: str
    """Of the rows' values, whichever files and maps hold them."""
    nulls: dict[str, int] = {}
    """For each feature, the rows that had no value before its default."""
    own_input: tuple[str, int] | None = None
    """The fingerprint and size of just those files that have rows of the day."""
    catalogue: CatalogueRecord | None = None
    outcomes: dict[str, OutcomeRecord] = {}
    duplicates: int = 0
    job: JobRecord = JobRecord()
    expired_rows: int | None = None
    """Once retention has taken the day's rows, how many there were."""

    @property
    def file_name(self) -> str:
        return manifest_name(self.number)

    def changes(self, meaning: Mapping[str, Any]) -> list[str]:
        """The keys of a pipeline that would give the day other values. ZCH settings would not: keys stay the same."""
        ours, theirs = (without_zch_settings(each) for each in (self.spec, spec_on_day(meaning, self.day)))
        return differing_keys(ours, theirs)

    def inputs_like(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What it has for the features and labels in a model's `inputs`."""
        fitted = {name: digest for name, digest in self.fit_fingerprints.items() if name in inputs["features"]}
        return model_input_spec(self.spec, inputs["features"], inputs["labels"]) | {"fit": fitted}

    def lacks(self, inputs: Mapping[str, Any]) -> list[str]:
        """The definitions among a model's `inputs` that the day was not built with."""
        return differing_keys(self.inputs_like(inputs), spec_on_day(inputs, self.day))
