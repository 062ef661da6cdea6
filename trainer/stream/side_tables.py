"""The side tables that a day's events are joined with. They are read from where the Spark job reads them."""

import time
from collections.abc import Callable
from datetime import date
from typing import Any

from features.columns.side_table import SideTable
from features.config.pipeline import DataPipeline
from features.engine.tables.opening import open_side_table
from features.engine.tables.side_tables import load_side_table, snapshot_before
from features.io.file_listing import list_files
from features.io.splits import InputFile
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store

LOOK_SECONDS = 60


class SideTableCache:
    """A table that only Spark can read is taken from the store's copy, as of the day `stored`.

    Through `decide` one rank reads for all, as a file may change between two readings.
    """

    def __init__(
        self, data: DataPipeline, store: Store, stored: Manifest, decide: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self.data, self.joins, self.decide = data, dict(enumerate(data.source.joins)), decide
        self._copies = {n: store.side_table(stored.sides[n]) for n, own in self.joins.items() if own.read_by_spark}
        self._files: dict[int, list[InputFile]] = decide(self._list)
        self._read: dict[int, dict[object, SideTable]] = {number: {} for number in self._files}
        self._columns, self._looked = dict[int, list[str]](), time.monotonic()
        self.columns = [side.columns for side in self.on(date.max)]
        """The columns that each join gives."""

    def on(self, day: date) -> list[SideTable]:
        return [self._copies.get(number) or self._table(number, day) for number in self.joins]

    def is_due(self) -> bool:
        return bool(self._files) and time.monotonic() > self._looked + LOOK_SECONDS

    def renew(self) -> None:
        """Takes up files that have come or changed. If those cannot be read, the tables stay as they are."""
        before, self._looked = self._files, time.monotonic()
        try:
            self._files = self.decide(self._list)
            self.on(date.max)
        except RecmillError as error:
            self._files = before
            warn(f"the side tables stay as they were: {error}")

    def _list(self) -> dict[int, list[InputFile]]:
        joins = {number: join for number, join in self.joins.items() if not join.read_by_spark}
        return {number: list_files(str(join.path), f"source.joins.{number}.path") for number, join in joins.items()}

    def _table(self, number: int, day: date) -> SideTable:
        if not (files := snapshot_before(day, self._files[number])):
            raise RecmillError(f"source.joins.{number}: there is no snapshot from before {day}.")
        read, key = self._read[number], tuple((file.name, file.size, file.modified) for file in files)
        table: SideTable = read.pop(key) if key in read else self.decide(lambda: self._load(number, files))
        if lost := set(self._columns.setdefault(number, table.columns)).symmetric_difference(table.columns):
            raise RecmillError(f"source.joins.{number}: only some of the table's files have the column {min(lost)}.")
        self._read[number] = dict(list(read.items())[-2:]) | {key: table}  # yesterday's, today's and the newest
        return table

    def _load(self, number: int, files: list[InputFile]) -> SideTable:
        try:
            return load_side_table(number, self.joins[number], open_side_table(self.data, number, files))
        except OSError as error:
            raise RecmillError(f"source.joins.{number}: {error}") from None
