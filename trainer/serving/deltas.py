"""What a stream has changed in a version, as files beside its export. docs/store.md describes the format."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import safetensors.numpy

from features.runtime.errors import RecmillError
from features.store.manifest import Versioned
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export, ExportFiles


@dataclass(frozen=True, order=True)
class DeltaFile:
    """Its name tells all that decides whether to read it."""

    number: int
    line: str
    """The same for the deltas of one run of the stream. After a crash, it goes another way from its checkpoint."""
    whole: bool
    """Whether it has every change since the export, and not just those since the delta before."""
    checksum: int

    @property
    def name(self) -> str:
        return (
            f"delta-{self.number:08d}-{self.line}-{'whole' if self.whole else 'step'}-{self.checksum:08x}.safetensors"
        )

    @classmethod
    def among(cls, names: Iterable[str]) -> list[Self]:
        """In order."""
        found = (re.fullmatch(r"delta-(\d+)-(\w+)-(whole|step)-([0-9a-f]{8})\.safetensors", name) for name in names)
        return sorted(cls(int(own[1]), own[2], own[3] == "whole", int(own[4], 16)) for own in found if own)


def remove_deltas(files: ExportFiles, before: int | None = None) -> None:
    for file in DeltaFile.among(files.names()):
        if before is None or file.number < before:
            files.remove(file.name)


@dataclass(frozen=True)
class CatchUpPlan:
    reload: bool
    """Whether the deltas go onto the export, read anew, and not onto what is served."""
    files: list[DeltaFile]
    missing: int | None = None
    """The delta for want of which later ones must wait."""


def plan_catch_up(files: list[DeltaFile], applied: DeltaFile | None) -> CatchUpPlan:
    """The way from what is served to the newest model that these files give."""
    if not files:
        return CatchUpPlan(applied is not None, [])
    newest = files[-1]
    line = {own.number: own for own in files if own.line == newest.line}
    reached = applied.number if applied and applied.line == newest.line else None
    start = max((own.number for own in line.values() if own.whole and own.number > (reached or 0)), default=None)
    if start is None and reached is None:
        return CatchUpPlan(False, [], min(line) - 1)
    first = stop = start or (reached or 0) + 1
    while stop in line:
        stop += 1
    unbroken = reached is not None and all(number in line for number in range(reached + 1, first))
    chain = [line[number] for number in range(first, stop)]
    return CatchUpPlan(applied is not None and not unbroken, chain, stop if stop <= newest.number else None)


class DeltaRecord(Versioned):
    trained_rows: int
    """Since the export."""
    event_time: datetime


@dataclass(frozen=True)
class DeltaRows:
    """Some rows of a table, in order."""

    places: np.ndarray
    content: np.ndarray
    """[rows, bytes], in the export's precision."""
    keys: np.ndarray | None


@dataclass(frozen=True)
class Delta:
    record: DeltaRecord
    dense: Mapping[str, np.ndarray]
    tables: Mapping[str, DeltaRows]

    def encode(self) -> bytes:
        tensors = {"record": np.frombuffer(self.record.encode(), np.uint8)}
        tensors |= {f"dense/{name}": own for name, own in self.dense.items()}
        for name, own in self.tables.items():
            tensors |= {f"rows/{name}": own.places, f"weight/{name}": own.content}
            tensors |= {} if own.keys is None else {f"keys/{name}": own.keys}
        return safetensors.numpy.save(tensors)

    @classmethod
    def read(cls, export: Export, file: DeltaFile, form: RowFormat) -> "Delta":
        """Checks all that could go wrong in applying it, which cannot be undone."""
        tensors = safetensors.numpy.load(export.read(file.name, {file.name: file.checksum}))
        record, tables = DeltaRecord.decode(tensors["record"].tobytes(), file.name), {}
        for name, height in export.features.table_heights().items():
            places, content, keys = (tensors.get(f"{part}/{name}") for part in ("rows", "weight", "keys"))
            if (
                places is None
                or content is None
                or content.shape != (len(places), form.bytes)
                or not ((places >= 0) & (places < height)).all()
                or (None if keys is None else len(keys))
                != (len(places) if name in export.features.zch_tables() else None)
            ):
                raise RecmillError(f"{file.name} is not of this model: it does not fit the table {name}.")
            tables[name] = DeltaRows(places, content, keys)
        dense = {name.removeprefix("dense/"): own for name, own in tensors.items() if name.startswith("dense/")}
        return cls(record, dense, tables)


def name_delta(number: int, line: str, whole: bool, content: bytes) -> DeltaFile:
    return DeltaFile(number, line, whole, zlib.crc32(content))
