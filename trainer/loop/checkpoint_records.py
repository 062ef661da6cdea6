"""The records that commit checkpoints. Reading them needs no torch."""

import re
import time
from collections.abc import Iterable
from datetime import date
from typing import Any

from pydantic import BaseModel

from features.locations import DRAFT, Location
from features.store import Store
from features.store.manifest import Versioned
from features.zch.layout import Layout
from trainer.segments import Trained

ABANDONED_AFTER_SECONDS = 86_400


class SavedMap(BaseModel):
    layout: Layout
    fingerprint: str


class Checkpoint(Versioned):
    number: int = 0
    folder: str = ""
    definition: dict[str, dict[str, Any]]
    """What must stay the same for training to continue: features, label, model and kinds of optimizer."""
    feature_order: list[str]
    fit_fingerprints: dict[str, str]
    steps: int
    trained: dict[date, Trained]
    maps: dict[str, SavedMap]

    @property
    def map_day(self) -> date:
        """The day whose maps it holds."""
        return max(self.trained)

    def needs(self, days: Iterable[date]) -> list[date]:
        """Those that training from here has yet to read, and the one whose state its export takes."""
        first, last = min(self.trained), self.map_day
        return [
            day for day in days if day >= last or (day > first and (day not in self.trained or self.trained[day].stop))
        ]


def newest_checkpoints(store: Store) -> dict[str, Checkpoint]:
    """Of every model that trains on a store, by its name."""
    names = [info.base_name for info in (store.root / "checkpoints").children() if not info.is_file]
    return {name: record for name in names if (record := CheckpointRecords(store, name).newest())}


class CheckpointRecords:
    def __init__(self, store: Store, name: str) -> None:
        self.root = store.root / "checkpoints" / name

    def numbers(self) -> list[int]:
        found = (re.fullmatch(r"_checkpoint-(\d+)\.json", info.base_name) for info in self.root.children())
        return sorted(int(match[1]) for match in found if match)

    def file(self, number: int) -> Location:
        return self.root / f"_checkpoint-{number:06d}.json"

    def newest(self) -> Checkpoint | None:
        return Checkpoint.read(self.file(numbers[-1])) if (numbers := self.numbers()) else None

    def surplus(self, keep: int | None) -> list[Location]:
        """All but the newest `keep`, records first, and what killed trainers left."""
        numbers = self.numbers()
        kept = numbers[-keep:] if keep else numbers
        folders = {Checkpoint.read(self.file(number)).folder for number in kept}
        found = [self.file(number) for number in numbers if number not in kept]
        for info in self.root.children():
            match, entry = re.fullmatch(r"(\d+)-[0-9a-f]{12}", info.base_name), self.root / info.base_name
            if (match and entry.name not in folders) or entry.name.startswith(DRAFT):
                # One that is ahead of every record may be being written at this moment.
                times = [each.mtime_ns for each in (entry.children() if match else [info])] or [info.mtime_ns]
                idle = all(each and each / 1e9 < time.time() - ABANDONED_AFTER_SECONDS for each in times)
                found += [entry] if idle or (match and int(match[1]) <= max(numbers, default=0)) else []
        return found
