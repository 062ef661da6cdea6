"""Deltas: what a stream has changed in a model's weights, as files beside its export. docs/store.md has the format."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import safetensors.numpy

from features.runtime.errors import RecmillError
from features.store.versioned import Versioned
from trainer.serving.stored.export import Export, ExportFiles
from trainer.serving.stored.row_format import RowFormat


@dataclass(frozen=True, order=True)
class DeltaFile:
    """The parts of a delta's file name, which tell all that decides whether to read it."""

    number: int
    lineage: str
    """The same for all deltas of one run of the stream. After a crash, the next run diverges from the checkpoint."""
    whole: bool
    """Whether it has every change since the export, and not just those since the delta before."""
    checksum: int

    @property
    def name(self) -> str:
        """The file's name."""
        kind = "whole" if self.whole else "step"
        return f"delta-{self.number:08d}-{self.lineage}-{kind}-{self.checksum:08x}.safetensors"

    @classmethod
    def among(cls, names: Iterable[str]) -> list[Self]:
        """Returns the deltas among these file names, the oldest first."""
        matches = (re.fullmatch(r"delta-(\d+)-(\w+)-(whole|step)-([0-9a-f]{8})\.safetensors", name) for name in names)
        return sorted(cls(int(m[1]), m[2], m[3] == "whole", int(m[4], 16)) for m in matches if m)


def name_delta(number: int, lineage: str, whole: bool, content: bytes) -> DeltaFile:
    """Returns the name for an encoded delta."""
    return DeltaFile(number, lineage, whole, zlib.crc32(content))


def remove_deltas(files: ExportFiles, before: int | None = None) -> None:
    """Removes the deltas whose number is less than `before`, or all of them."""
    for file in DeltaFile.among(files.names()):
        if before is None or file.number < before:
            files.remove(file.name)


@dataclass(frozen=True)
class CatchUpPlan:
    """The deltas that a server is to apply, in order."""

    reload: bool
    """Whether they go onto the export, read anew, and not onto what is being served."""
    files: list[DeltaFile]
    missing: int | None = None
    """The number of a missing delta that later ones must wait for."""


def plan_catch_up(files: list[DeltaFile], applied: DeltaFile | None) -> CatchUpPlan:
    """Plans how a model whose last delta is `applied` reaches the newest weights that `files` (in order) can give."""
    if not files:
        return CatchUpPlan(applied is not None, [])
    newest = files[-1]
    by_number = {file.number: file for file in files if file.lineage == newest.lineage}
    reached = applied.number if applied and applied.lineage == newest.lineage else None
    last_whole = max((n for n, file in by_number.items() if file.whole and n > (reached or 0)), default=None)
    if last_whole is None and reached is None:
        return CatchUpPlan(False, [], min(by_number) - 1)
    first = stop = last_whole or (reached or 0) + 1
    while stop in by_number:
        stop += 1
    unbroken = reached is not None and all(number in by_number for number in range(reached + 1, first))
    chain = [by_number[number] for number in range(first, stop)]
    return CatchUpPlan(applied is not None and not unbroken, chain, stop if stop <= newest.number else None)


class DeltaRecord(Versioned):
    """How far the stream had come: the rows that it had trained on since the export, and their event time."""

    trained_rows: int
    event_time: datetime


@dataclass(frozen=True)
class DeltaRows:
    """The changed rows of one table."""

    indices: np.ndarray
    """Their row numbers, ascending."""
    content: np.ndarray
    """uint8 [rows, bytes], in the export's precision."""
    keys: np.ndarray | None
    """Their keys, in a ZCH table."""


@dataclass(frozen=True)
class Delta:
    """All dense weights, and the changed rows of every table."""

    record: DeltaRecord
    dense: Mapping[str, np.ndarray]
    tables: Mapping[str, DeltaRows]

    def encode(self) -> bytes:
        """Returns the content of the delta's file."""
        tensors = {"record": np.frombuffer(self.record.encode(), np.uint8)}
        tensors |= {f"dense/{name}": weights for name, weights in self.dense.items()}
        for name, rows in self.tables.items():
            tensors |= {f"rows/{name}": rows.indices, f"weight/{name}": rows.content}
            if rows.keys is not None:
                tensors[f"keys/{name}"] = rows.keys
        return safetensors.numpy.save(tensors)

    @classmethod
    def read(cls, export: Export, file: DeltaFile, row_format: RowFormat) -> Self:
        """Reads a delta, and checks all that could go wrong in applying it, as that cannot be undone."""
        tensors = safetensors.numpy.load(export.read(file.name, {file.name: file.checksum}))
        record, tables = DeltaRecord.decode(tensors["record"].tobytes(), file.name), {}
        for name, height in export.features.table_heights().items():
            indices, content, keys = (tensors.get(f"{part}/{name}") for part in ("rows", "weight", "keys"))
            if (
                indices is None
                or content is None
                or content.shape != (len(indices), row_format.bytes)
                or not ((indices >= 0) & (indices < height)).all()
                or (keys is not None) != (name in export.features.zch_tables())
                or (keys is not None and len(keys) != len(indices))
            ):
                raise RecmillError(f"{file.name} is not of this model: it does not fit the table {name}.")
            tables[name] = DeltaRows(indices, content, keys)
        dense = {name.removeprefix("dense/"): array for name, array in tensors.items() if name.startswith("dense/")}
        return cls(record, dense, tables)
