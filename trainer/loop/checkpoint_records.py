"""The records that commit checkpoints. Reading them needs no torch."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.locations import DRAFT, Location
from features.store import Store
from features.store.leftovers import is_abandoned
from features.store.manifest import Versioned
from features.zch.layout import Layout
from trainer.embeddings.blocks import Block
from trainer.segments import Stretch, Trained
from trainer.train_settings import TrainSpec


class SavedMap(BaseModel):
    layout: Layout
    fingerprint: str


class Checkpoint(Versioned):
    """Only one with sparse pieces is of version 3.

    A record of version 1 reads as this with the defaults: a finished job, and every table in one piece.
    """

    format_version: int = 2
    newest_format: ClassVar[int] = 3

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
    trained: dict[date, Trained]
    inherited: dict[date, Trained] = Field({})
    """What the model that it was fine-tuned from had learnt of this store."""
    progress: Stretch | None = None
    """The rows that it was in the midst of."""
    mapped_on: date | None = None
    maps: dict[str, SavedMap] = Field({})
    pieces: dict[str, list[Block]] = Field({})
    sparse: bool = False
    """Whether the pieces have only the rows that training has touched."""
    job_rows: int = 0
    """How many rows the command that wrote it had trained on."""

    @property
    def reached(self) -> dict[date, Trained]:
        return self.trained | (self.progress.as_trained if self.progress else {})

    @property
    def seen(self) -> dict[date, Trained]:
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


class Scores(Versioned):
    metrics: dict[str, float]


def piece_name(table: str, block: Block) -> str:
    return f"table-{table}.{block.row}.{block.column}"


def newest_checkpoints(store: Store) -> dict[str, Checkpoint]:
    """Of every model that trains on a store, by its name."""
    names = [info.base_name for info in (store.root / "checkpoints").children() if not info.is_file]
    return {name: record for name in names if (record := CheckpointRecords.of(store, name).newest())}


@dataclass(frozen=True)
class CheckpointRecords:
    root: Location

    @classmethod
    def of(cls, store: Store, name: str) -> "CheckpointRecords":
        return cls(store.root / "checkpoints" / name)

    def numbers(self) -> list[int]:
        found = (re.fullmatch(r"_checkpoint-(\d+)\.json", info.base_name) for info in self.root.children())
        return sorted(int(match[1]) for match in found if match)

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
            changes = {"number": numbers[-1] + 1, "abandoned": record.abandoning(numbers), "job_rows": 0}
            again = record.model_copy(update=changes)
            try:
                self.file(again.number).publish(again.encode())
            except FileExistsError:
                raise RecmillError("A job is training this model. Stop it, or let it end, and try again.") from None

    def pinned(self) -> set[str]:
        """The folders that stay whatever is kept otherwise."""
        return {info.base_name for info in (self.root / "_pinned").children()}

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
            (self.root / record.folder / "metrics.json").publish(Scores(metrics=metrics).encode())

    def _ranked(self, records: list[Checkpoint], settings: TrainSpec) -> list[Checkpoint]:
        """Those of the newest model that have the monitored metric, the best first."""
        merits = {}
        for record in self.line(records):
            with suppress(FileNotFoundError):
                merits[record.number] = settings.merit(Scores.read(self.root / record.folder / "metrics.json").metrics)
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
        folders, newest = (
            {each.folder for each in kept} | (self.pinned() if pinned is None else pinned),
            records[-1].number if records else 0,
        )
        found = [self.file(each.number) for each in records if each.folder not in folders]
        for info in self.root.children():
            match, entry = re.fullmatch(r"(\d+)-[0-9a-f]{12}", info.base_name), self.root / info.base_name
            if (match and entry.name not in folders) or entry.name.startswith(DRAFT):
                # One that is ahead of every record may be being written at this moment.
                found += [entry] if (match and int(match[1]) <= newest) or is_abandoned(entry) else []
        return found
