"""The records that commit checkpoints. Reading them needs no torch."""

import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from features.config.feature_set import FeatureSet
from features.io.locations import DRAFT_PREFIX, Location, last_file_number
from features.runtime.errors import RecmillError
from features.store.maintenance.orphan_files import is_abandoned
from features.store.store import Store
from features.store.versioned import Versioned
from features.zch.layout import Layout
from trainer.config.sections.train import TrainSpec
from trainer.config.segments import TrainedDay, TrainingPhase
from trainer.embeddings.blocks import Block

CHECKPOINT_FOLDER = re.compile(r"(\d+)-[0-9a-f]{12}")
"""The name of a checkpoint's folder, which begins with the number of its first record."""


class SavedMap(BaseModel):
    layout: Layout
    fingerprint: str


class Checkpoint(Versioned):
    """The record that commits a checkpoint. Format 2 has no sparse pieces."""

    format_version: int = 3
    oldest_format: ClassVar[int] = 2
    advice_if_damaged: ClassVar[str] = "Restore it from a copy, or delete it to do without that checkpoint."

    number: int = 0
    folder: str = ""
    lineage: int = 0
    """The number with which this model began."""
    abandoned: list[tuple[int, int]] = Field([])
    """The first and the last of each run of checkpoints that training has gone back from."""
    run_id: str | None = None
    definition: dict[str, dict[str, Any]]
    """What must stay the same for training to continue: features, label, model and kinds of optimizer."""
    feature_order: list[str]
    inputs: tuple[list[str], list[str]] | None = None
    """The model's embedded fields, and its numbers."""
    fit_fingerprints: dict[str, str]
    steps: int = 0
    loss_scale: float | None = None
    optimizers: dict[str, str] = Field({})
    trained: dict[date, TrainedDay]
    inherited: dict[date, TrainedDay] = Field({})
    """What the model that it was fine-tuned from had learnt of this store."""
    fine_tuned: bool = False
    """Whether the model began from another's weights, which training it again from the store would lose."""
    whole_history: bool = False
    """Whether the model began with the store's first day, and so learns earlier days that arrive later."""
    progress: TrainingPhase | None = None
    """The rows that it was in the midst of."""
    mapped_on: date | None = None
    maps: dict[str, SavedMap] = Field({})
    pieces: dict[str, list[Block]] = Field({})
    sparse: bool = False
    """Whether the pieces have only the rows that training has touched."""
    job_rows: int = 0
    """How many rows the command that wrote it had trained on."""
    earlier_rows: int = 0
    """How many the interrupted commands that it went on from had trained on."""
    checksums: dict[str, int] = Field({})
    """The CRC-32 of each of a stream's own files. The model's files hold theirs."""

    def encode(self) -> bytes:
        content = json.loads(super().encode())
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode()

    @classmethod
    def _check_content(cls, content: dict[str, Any]) -> None:
        # Release 0.1.0 wrote no checksum.
        if "checksum" in content and content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum is wrong")

    def rows_to_carry(self, counted_already: int) -> int:
        """The `earlier_rows` of a command that goes on from here, and begins with `counted_already` as `job_rows`."""
        return self.earlier_rows + self.job_rows - counted_already if self.progress else 0

    @property
    def reached(self) -> dict[date, TrainedDay]:
        return self.trained | (self.progress.as_trained if self.progress else {})

    @property
    def seen(self) -> dict[date, TrainedDay]:
        """The rows that it must not be judged on."""
        whole = {day: own for day, own in self.inherited.items() if not (own.stop or own.split)}
        return self.inherited | self.reached | whole

    @property
    def map_day(self) -> date:
        """The day whose maps it holds."""
        return self.mapped_on or max(self.trained)

    def abandoning(self, numbers: list[int]) -> list[tuple[int, int]]:
        """For a checkpoint that goes on from this one, when these exist."""
        return [*self.abandoned, *[(self.number + 1, max(numbers))] * (max(numbers) > self.number)]

    def needs(self, days: Iterable[date]) -> list[date]:
        """Those that training from here has yet to read, and the one whose state its export takes."""
        first, last = min(self.reached), max(self.reached)
        return [
            day for day in days if day >= last or (day >= first and (day not in self.trained or self.trained[day].stop))
        ]

    def lacks(self, features: FeatureSet) -> list[str]:
        """The features that were added, with `since`, after the model began."""
        return [
            name for name, own in features.features.items() if own.since and name not in self.definition["features"]
        ]

    def refitted(self, features: FeatureSet) -> list[str]:
        """The tables whose rows have come to mean something else."""
        now = features.fit_fingerprints()
        return [
            table
            for table, names in features.tables.items()
            if any(now.get(n) != self.fit_fingerprints.get(n) for n in names)
        ]


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


class CheckpointMetrics(Versioned):
    metrics: dict[str, float]


def piece_name(table: str, block: Block) -> str:
    return f"table-{table}.{block.row}.{block.column}"


def model_names(store: Store, *known: str) -> list[str]:
    """Of the models that train on a store, with those that are `known` whatever a listing shows."""
    return sorted(
        {*known, *(info.base_name for info in (store.root / "checkpoints").all_children() if not info.is_file)}
    )


def newest_checkpoints(store: Store, *known: str) -> dict[str, Checkpoint]:
    """Of every model that trains on a store, by its name."""
    names = model_names(store, *known)
    return {name: record for name in names if (record := CheckpointRecords.of(store, name).newest())}


@dataclass(frozen=True)
class CheckpointRecords:
    root: Location

    @classmethod
    def of(cls, store: Store, name: str) -> "CheckpointRecords":
        return cls(store.root / "checkpoints" / name)

    def numbers(self) -> list[int]:
        """A record that is not listed is looked for by name: that of each folder, and those after the last."""
        names = [info.base_name for info in self.root.all_children()]
        numbers = {int(match[1]) for name in names if (match := re.fullmatch(r"_checkpoint-(\d+)\.json", name))}
        of_folders = {int(match[1]) for name in names if (match := CHECKPOINT_FOLDER.fullmatch(name))}
        numbers |= {number for number in of_folders - numbers if self.file(number).can_open()}
        after = range(max(numbers, default=0) + 1, last_file_number(numbers, self.file) + 1)
        return sorted({*numbers, *after})

    def is_committed(self, record: Checkpoint) -> bool:
        file = self.file(record.number)
        return file.can_open() and Checkpoint.read(file).folder == record.folder

    def file(self, number: int) -> Location:
        return self.root / f"_checkpoint-{number:06d}.json"

    def all(self) -> list[Checkpoint]:
        return [Checkpoint.read(self.file(number)) for number in self.numbers()]

    def newest(self) -> Checkpoint | None:
        return Checkpoint.read(self.file(numbers[-1])) if (numbers := self.numbers()) else None

    def line(self, records: list[Checkpoint] | None = None) -> list[Checkpoint]:
        """The newest checkpoint and those that it descends from, the newest first."""
        found = (self.all() if records is None else records)[::-1]
        own = (each for each in found if each.lineage == found[0].lineage)
        return [each for each in own if not any(first <= each.number <= last for first, last in found[0].abandoned)]

    def rewind_to(self, record: Checkpoint) -> None:
        """Makes it the newest, by a new record of the same files."""
        numbers = self.numbers()
        if Checkpoint.read(self.file(numbers[-1])).folder != record.folder:
            changes = {"number": numbers[-1] + 1, "abandoned": record.abandoning(numbers)}
            again = record.model_copy(update=changes | {"job_rows": 0, "earlier_rows": 0})
            try:
                self.file(again.number).publish(again.encode())
            except FileExistsError:
                raise RecmillError("A job is training this model. Stop it, or let it end, and try again.") from None

    def pinned(self) -> set[str]:
        """The folders that stay whatever is kept otherwise."""
        return {info.base_name for info in (self.root / "_pinned").all_children()}

    def pin(self, folders: set[str]) -> None:
        before = self.pinned()
        for folder in folders - before:
            (self.root / "_pinned").make_folder()
            (self.root / "_pinned" / folder).write(b"")
        for folder in before - folders:
            (self.root / "_pinned" / folder).remove()

    def named(self, name: str, settings: TrainSpec) -> Checkpoint:
        """By its number, or the `latest` or the `best`."""
        if not (numbers := self.numbers()):
            raise RecmillError(f"There are no checkpoints in {self.root}.")
        if name == "best" and (best := self._ranked(self.all(), settings)):
            return best[0]
        if name != "latest" and not (name.isdecimal() and int(name) in numbers):
            raise RecmillError(
                f'{self.root} has no checkpoint "{name}". It has {", ".join(map(str, numbers[-20:]))} and latest.'
            )
        return Checkpoint.read(self.file(numbers[-1] if name == "latest" else int(name)))

    def write_metrics(self, record: Checkpoint, metrics: dict[str, float]) -> None:
        """The first that it gets stay."""
        with suppress(FileExistsError):
            (self.root / record.folder / "metrics.json").publish(CheckpointMetrics(metrics=metrics).encode())

    def _ranked(self, records: list[Checkpoint], settings: TrainSpec) -> list[Checkpoint]:
        """Those of the newest model that have the monitored metric, the best first."""
        merits = {}
        for record in self.line(records):
            with suppress(FileNotFoundError):
                merits[record.number] = settings.merit(
                    CheckpointMetrics.read(self.root / record.folder / "metrics.json").metrics
                )
        known = {number: merit for number, merit in merits.items() if merit is not None}
        return sorted((each for each in records if each.number in known), key=lambda each: -known[each.number])

    def surplus(
        self, settings: TrainSpec, keep_last: int | None = None, pinned: set[str] | None = None
    ) -> list[Location]:
        """What is not to be kept, records first, and what killed trainers left.

        Without a `keep_last`, every job's last checkpoint stays, and of those from the midst of a job only the newest.
        """
        records, keep_last = self.all(), keep_last or settings.checkpoint.keep_last
        kept = records[-keep_last:] if keep_last else [each for each in records if not each.progress] + records[-1:]
        kept += (
            self._ranked(records, settings)[: settings.checkpoint.keep_best] if settings.checkpoint.keep_best else []
        )
        if records and (progress := records[-1].progress) and progress.best:
            kept += [each for each in records if each.number == progress.best[0]]
        names, committed = [info.base_name for info in self.root.children()], {each.folder for each in records}
        unwanted = {*committed, *filter(CHECKPOINT_FOLDER.fullmatch, names)} - {each.folder for each in kept}
        if pinned is None:
            pinned = {folder for folder in unwanted if (self.root / "_pinned" / folder).can_open()}
        unwanted -= pinned
        found = [self.file(each.number) for each in records if each.folder in unwanted]
        newest = records[-1].number if records else 0
        found += [self.root / name for name in sorted(unwanted) if name in committed or self._is_orphan(name, newest)]
        return found + [
            self.root / name for name in names if name.startswith(DRAFT_PREFIX) and is_abandoned(self.root / name)
        ]

    def _is_orphan(self, folder: str, newest: int) -> bool:
        """Whether a folder that none of the records read names is a dead job's, and not one whose record was missed."""
        number = int(folder.partition("-")[0])
        if self.file(number).can_open() and Checkpoint.read(self.file(number)).folder == folder:
            return False
        # One that is ahead of every record may be being written at this moment.
        return number <= newest or is_abandoned(self.root / folder)
