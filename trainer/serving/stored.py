"""An export's files and their records, wherever they lie. docs/store.md describes the format."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import BaseModel, Field

from features.config.feature_set import FeatureSet
from features.config.id_columns import IdColumn
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import Versioned
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.retrieval import IndexSpec
from trainer.config.segments import Segment, TrainedDay
from trainer.config.tasks import Task, Tasks
from trainer.serving.point_in_time import Clock
from trainer.serving.precision import Precision

EXPORT_RECORD_FILE = "recmill.json"


class ExportFiles(Protocol):
    """A flat folder. Its methods raise OSError."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None: ...

    def names(self) -> list[str]: ...

    def remove(self, name: str) -> None: ...


@dataclass(frozen=True)
class LocationFolder:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    def read(self, name: str) -> bytes:
        return self.location.retrying((self.location / name).read)

    def write(self, name: str, content: bytes) -> None:
        self.location.make_folder()
        (self.location / name).publish(content)

    def names(self) -> list[str]:
        return [] if self.location.info().is_file else [info.base_name for info in self.location.children()]

    def remove(self, name: str) -> None:
        (self.location / name).remove()


class DenseProgram(BaseModel):
    """The dense part as torch.export or AOTInductor left it, which only a like machine can run."""

    compiled: bool
    made_for: str


class RetrievalRecord(BaseModel):
    user: str | None
    """The feature by which seen items are known, if the export has those."""
    index: IndexSpec
    decimal: str | None
    """The mark in the items' raw columns."""


class ExportRecord(Versioned):
    """The record that commits an export. Format 4 has no sparse tables, and format 3 no retrieval either."""

    format_version: int = 5
    oldest_format: ClassVar[int] = 3

    feature_set: dict[str, Any]
    label: str
    """The main task's."""
    tasks: list[Task]
    inputs: dict[str, Any]
    """The definitions of features and labels as manifests have them, to tell which days it can be judged on."""
    model: str
    options: dict[str, Any]
    parts: dict[str, Any] = Field({})
    null_values: dict[str, list[str]]
    """By column, as a side table has its own."""
    decimals: dict[str, str]
    id_columns: dict[str, IdColumn] = Field({})
    """The raw columns whose ids are checked, or normalized, as they were for training."""
    side_keys: list[list[str]]
    clock: Clock
    trained: dict[date, TrainedDay]
    holdout: list[Segment]
    state_origin: str = ""
    precision: Precision = "fp32"
    pieces: dict[str, list[int]]
    """For each table, the row at which each of its files begins."""
    sparse: dict[str, int] = Field({})
    """For each table whose files have only some of its rows, how many. The others are zeros."""
    program: DenseProgram | None = None
    retrieval: RetrievalRecord | None = None
    checksums: dict[str, int] = Field({})


class StateRecord(Versioned):
    """Newer side tables and point-in-time state. Their files' names begin with `prefix`."""

    number: int
    day: date
    prefix: str
    origin: str
    """A digest of what it was made from."""
    checksums: dict[str, int]

    @property
    def name(self) -> str:
        return f"state-{self.number:06d}.json"


def piece_file(table: str, row: int) -> str:
    return f"table-{table}.{row}.safetensors"


class Export:
    """`record` is given for one whose own is not written yet."""

    def __init__(self, files: ExportFiles, record: ExportRecord | None = None) -> None:
        self.files = files
        self.record = record or ExportRecord.decode(self.read(EXPORT_RECORD_FILE, {}), f"{files}/{EXPORT_RECORD_FILE}")

    @cached_property
    def features(self) -> FeatureSet:
        return FeatureSet.parse(self.record.feature_set)

    @cached_property
    def model(self) -> ModelSpec:
        return ModelSpec.parse({"type": self.record.model} | self.record.parts | self.record.options)

    @cached_property
    def tasks(self) -> Tasks:
        return Tasks(self.record.tasks)

    @property
    def scoring_definitions(self) -> dict[str, Any]:
        """The record's `inputs`, with only those labels that a feature looks at."""
        inputs = self.record.inputs
        return inputs | {"labels": {name: inputs["labels"][name] for name in self.features.labels_read()}}

    def read(self, name: str, checksums: Mapping[str, int] | None = None) -> bytes:
        try:
            content = self.files.read(name)
        except OSError as error:
            raise RecmillError(f"Cannot read {name} of the model in {self.files}: {error}") from None
        expected = (self.record.checksums if checksums is None else checksums).get(name)
        if expected is not None and zlib.crc32(content) != expected:
            raise self._damaged(name, "its checksum is wrong")
        return content

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self.read(name))
        except safetensors.SafetensorError as error:
            raise self._damaged(name, str(error)) from None

    def table(self, name: str, checksums: Mapping[str, int] | None = None) -> pa.Table:
        try:
            return pq.ParquetFile(pa.BufferReader(self.read(name, checksums))).read().combine_chunks()
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(name, str(error)) from None

    def rows(self, table: str, start: int, stop: int) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """A table's rows a file at a time, reading no other files: the first's number, their bytes, and their keys."""
        for span, places, rows, keys in self.pieces(table, start, stop):
            if places is not None:
                rows, stored = np.zeros((len(span), rows.shape[1]), np.uint8), rows
                rows[places] = stored
            own = slice(max(span.start, start) - span.start, min(span.stop, stop) - span.start)
            yield span.start + own.start, rows[own], None if keys is None else keys[own]

    def pieces(
        self, table: str, start: int, stop: int
    ) -> Iterator[tuple[range, np.ndarray | None, np.ndarray, np.ndarray | None]]:
        """The files with any of those rows: the span of each, which of it it has if it is sparse, bytes and keys."""
        for first, end in pairwise([*self.record.pieces[table], self.features.table_heights()[table]]):
            if max(first, start) < min(end, stop):
                name = piece_file(table, first)
                tensors = self.tensors(name)
                places = tensors["rows"] if table in self.record.sparse else None
                if len(tensors["weight"]) != (count := end - first if places is None else len(places)):
                    raise self._damaged(name, f"it should have {count:,} rows")
                yield range(first, end), places, tensors["weight"].view(np.uint8), tensors.get("keys")

    def states(self) -> list[str]:
        """The names of its `StateRecord`s, the newest last."""
        try:
            return sorted(name for name in self.files.names() if re.fullmatch(r"state-\d+\.json", name))
        except OSError as error:
            raise RecmillError(f"Cannot list the model in {self.files}: {error}") from None

    def state(self, name: str) -> StateRecord:
        return StateRecord.decode(self.read(name), f"{self.files}/{name}")

    def newest_state(self) -> StateRecord | None:
        return self.state(names[-1]) if (names := self.states()) else None

    def _damaged(self, name: str, reason: str) -> RecmillError:
        return RecmillError(f"{name} of the model in {self.files} is damaged: {reason}. Restore it, or export again.")
