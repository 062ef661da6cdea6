"""Fills in the labels of rows whose windows have closed. They get files of their own, and the features stay."""

import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from features.columns.hashing import NO_KEY
from features.columns.ragged import split_by_group
from features.columns.times import day_to_number, describe_days
from features.config.outcomes import (
    NEVER_CLOSES,
    OUTCOME_RECORD,
    TOUCH_RECORD,
    LabelWindows,
    OutcomeSpec,
    attribute_outcomes,
    outcome_key_column,
)
from features.runtime.console import say, warn
from features.store.chains import ChainFiles
from features.store.delayed_labels import LabelUpdate, label_windows
from features.store.manifest import ROW_ID, TIME, ColumnRecord, DataFile, Manifest
from features.store.store import Store
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, contribution_table, process_by_unit
from spark_jobs.stages.column_statistics import combine_columns, describe_values
from spark_jobs.stages.map_lookup import ANY_DAY

TASK_ROWS = 2**23
"""About how many touches one task sorts."""


@dataclass(frozen=True)
class _File:
    closing: LabelWindows
    data: DataFile
    through: date | None
    """None for one whose rows only compete for outcomes."""


def fill_labels(
    spark: SparkSession,
    store: Store,
    stored: Mapping[date, Manifest],
    name: str,
    spec: OutcomeSpec,
    fills: Sequence[LabelUpdate],
    run: str,
) -> list[Manifest]:
    """Writes the files, and gives the days' next manifests."""
    say(f"Filling in {name} for {describe_days([own.day for own in fills])}.")
    throughs, days = {own.day: own.through for own in fills}, sorted({day for own in fills for day in own.touches})
    if gone := [day for day in days if stored[day].expired_rows is not None]:
        warn(f"gc has removed {describe_days(gone)}, so {name} is attributed without those rows.")
    files = [_File(label_windows(stored[d], spec.delay), own, throughs.get(d)) for d in days for own in stored[d].files]
    arrivals = [
        (record.name, part, day_to_number(after))
        for day, after in sorted({each for own in fills for each in own.arrivals})
        if (record := stored[day].outcomes[name]) and stored[day].expired_rows is None
        for part, count in enumerate(record.events)
        if count
    ]
    for day in throughs:
        store.labels(name, day).make_folder()
    work = _Work(
        store,
        name,
        spec,
        files,
        max(spark.sparkContext.defaultParallelism, sum(stored[d].rows for d in days) // TASK_ROWS),
        run,
    )
    given = tasks.map_items(spark, files, work.parts, work.touches, CONTRIBUTION_SCHEMA)
    given = given.union(tasks.map_items(spark, arrivals, work.parts, work.outcomes, CONTRIBUTION_SCHEMA))
    credits = process_by_unit(given, work.parts, work.parts, work.credits, CONTRIBUTION_SCHEMA)
    written = dict(
        tasks.collect_results(process_by_unit(credits, len(files), work.parts, work.write, tasks.RESULT_SCHEMA))
    )

    found = []
    for fill in fills:
        manifest, own = stored[fill.day], [written[n] for n, file in enumerate(files) if file.closing.day == fill.day]
        labelled = [
            file.model_copy(update={"labels": file.labels | {name: written_as}})
            for file, (written_as, _) in zip(manifest.files, own, strict=True)
        ]
        record = manifest.outcomes[name].model_copy(update={"through": fill.through, "basis": fill.basis})
        columns = manifest.columns | combine_columns([{name: figures} for _, figures in own])
        changes = {"files": labelled, "columns": columns, "outcomes": manifest.outcomes | {name: record}}
        found.append(manifest.model_copy(update=changes | {"number": manifest.number + 1}))
    if changed := [
        own.day
        for own in found
        if (old := stored[own.day]).outcomes[name].through == own.outcomes[name].through
        and old.columns[name] != own.columns[name]
    ]:
        say(f"The labels {name} of {describe_days(changed)} have changed with the days that were built again.")
    known = [own.columns[name] for own in found if own.columns[name].values]
    if arrivals and known and not any(own.min or own.max for own in known):
        warn(f"no row has been given a {name}. Do outcomes.{name}.key and its times match those of the events?")
    return found


def write_labels(store: Store, name: str, day: date, file: DataFile, labels: pa.Table, run: str) -> str:
    """In the row groups of the features' file, so that the two are read side by side."""
    location = store.labels(name, day) / f"{file.name[:10]}-{run}-{uuid.uuid4().hex[:6]}.parquet"
    with location.create() as stream, pq.ParquetWriter(stream, labels.schema, write_page_checksum=True) as writer:
        for start, rows in zip(np.cumsum([0, *file.row_groups]), file.row_groups, strict=False):
            writer.write_table(labels[start : start + rows], rows)
    return location.name


@dataclass(frozen=True)
class _Work:
    store: Store
    name: str
    spec: OutcomeSpec
    files: list[_File]
    parts: int
    run: str

    def touches(self, number: int, file: _File) -> Iterator[pa.Table]:
        rows = self.store.read_file(file.closing.day, file.data, [outcome_key_column(self.name), TIME, ROW_ID])
        found = np.empty(len(rows), TOUCH_RECORD)
        found["key"], found["time"] = rows[0].fill_null(NO_KEY).to_numpy(), rows[TIME].cast(pa.int64()).to_numpy()
        found["day"], found["row_id"] = day_to_number(file.closing.day), rows[ROW_ID].to_numpy()
        found["place"] = (number << 32) + np.arange(len(rows))
        yield self._by_key(found[file.closing.days(found["time"]) != NEVER_CLOSES])

    def outcomes(self, _: int, link: tuple[str, int, int]) -> Iterator[pa.Table]:
        rows = ChainFiles(self.store.root / "outcomes" / self.name).read_link(
            link[0], link[1], list(OUTCOME_RECORD.names or ())
        )
        found = np.empty(len(rows), OUTCOME_RECORD)
        for column in rows.column_names:
            found[column] = rows[column].to_numpy()
        yield self._by_key(found[found["day"] > link[2]])

    def _by_key(self, records: np.ndarray) -> pa.Table:
        records = records[records["key"] != NO_KEY]
        return _contributions(split_by_group(records, records["key"] % self.parts))

    def credits(self, _: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        """For each file, the places of its rows that outcomes go to, with those outcomes' days and values."""
        given = list(map(pickle.loads, payloads(ANY_DAY)))
        touches, outcomes = (
            np.concatenate([np.empty(0, kind), *(own for own in given if own.dtype == kind)])
            for kind in (TOUCH_RECORD, OUTCOME_RECORD)
        )
        chosen, outcomes = attribute_outcomes(touches, outcomes, self.spec.reach, self.spec.touch == "first")
        outcomes["key"] = chosen["place"] & (2**32 - 1)
        yield _contributions(split_by_group(outcomes, chosen["place"] >> 32))

    def write(self, number: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        if (through := (file := self.files[number]).through) is None:
            return
        rows = self.store.read_file(file.closing.day, file.data, [ROW_ID, TIME])
        closes = file.closing.days(rows[TIME].cast(pa.int64()).to_numpy())
        credits = np.sort(np.concatenate([np.empty(0, OUTCOME_RECORD), *map(pickle.loads, payloads(ANY_DAY))]))
        credits = credits[credits["day"] <= closes[credits["key"]]]
        sums = np.bincount(credits["key"], credits["value"], len(rows))
        labels = pa.array(
            (sums if self.spec.value else sums > 0).astype(np.float32), mask=closes > day_to_number(through)
        )
        table = pa.table({ROW_ID: rows[ROW_ID], self.name: labels})
        written = write_labels(self.store, self.name, file.closing.day, file.data, table, self.run)
        figures: ColumnRecord = describe_values("label", table[self.name], None)
        yield tasks.pickle_result((number, (written, figures)))


def _contributions(groups: list[tuple[int, np.ndarray]]) -> pa.Table:
    return contribution_table([(unit, day_to_number(ANY_DAY), pickle.dumps(own)) for unit, own in groups])
