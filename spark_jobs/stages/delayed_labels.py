"""Fills in the labels of rows whose outcome windows have closed. Labels get their own files, so features stay as is.

A touch is a stored row that an outcome could be credited to, such as the view before a purchase. Touches and outcomes
are shuffled by key for the attribution, and the credits are then shuffled by the file that holds their row.
"""

import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from features.columns.arrays import split_by_group
from features.columns.days import day_to_number, describe_days
from features.columns.hashing import NO_KEY
from features.config.outcomes import OutcomeSpec, outcome_key_column
from features.engine.attribution import OUTCOME_RECORD, TOUCH_RECORD, attribute_outcomes
from features.runtime.console import say, warn
from features.store.chains import ChainFiles
from features.store.delayed_labels import NEVER_CLOSES, LabelUpdate, LabelWindows, label_windows
from features.store.manifest import ROW_ID, TIME_COLUMN, ColumnRecord, DataFile, Manifest
from features.store.store import Store
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, contribution_table, process_by_unit
from spark_jobs.stages.column_statistics import combine_columns, describe_column
from spark_jobs.stages.map_lookup import ANY_DAY

TOUCHES_PER_TASK = 2**23
"""A touch is a stored row that an outcome may be credited to."""
_ROW_BITS = 32
"""A touch's `place` has its row in this many low bits, and the number of its file above them."""


@dataclass(frozen=True)
class _TouchFile:
    """A partition's file, whose rows may be credited with outcomes."""

    windows: LabelWindows
    data: DataFile
    through: date | None
    """Rows whose windows close by this day get a label. None if the rows only compete for outcomes, and get none."""


@dataclass(frozen=True)
class _OutcomeFile:
    link: str
    """The `OutcomeRecord.name` of the day that the outcomes came with."""
    part: int
    """The shard of the keys that the file holds."""
    after_day: int
    """Only outcomes that arrived after the day of this number count."""


def fill_labels(
    spark: SparkSession,
    store: Store,
    stored: Mapping[date, Manifest],
    name: str,
    spec: OutcomeSpec,
    updates: Sequence[LabelUpdate],
    run: str,
) -> list[Manifest]:
    """Writes the label files of the outcome `name`, and returns updated manifests for the caller to commit."""
    say(f"Filling in {name} for {describe_days([update.day for update in updates])}.")
    through_by_day = {update.day: update.through for update in updates}
    touch_days = sorted({day for update in updates for day in update.touch_days})
    if expired := [day for day in touch_days if stored[day].expired_rows is not None]:
        warn(f"gc has removed {describe_days(expired)}, so {name} is attributed without those rows.")
    touch_files = [
        _TouchFile(label_windows(stored[day], spec.delay), file, through_by_day.get(day))
        for day in touch_days
        for file in stored[day].files
    ]
    outcome_files = _outcome_files(stored, name, updates)
    for day in through_by_day:
        store.labels(name, day).make_folder()

    touch_count = sum(stored[day].rows for day in touch_days)
    parts = max(spark.sparkContext.defaultParallelism, touch_count // TOUCHES_PER_TASK)
    labeller = _Labeller(store, name, spec, touch_files, parts, run)
    touches = tasks.map_items(spark, touch_files, parts, labeller.read_touches, CONTRIBUTION_SCHEMA)
    outcomes = tasks.map_items(spark, outcome_files, parts, labeller.read_outcomes, CONTRIBUTION_SCHEMA)
    credits = process_by_unit(touches.union(outcomes), parts, parts, labeller.attribute, CONTRIBUTION_SCHEMA)
    written = dict(
        tasks.collect_results(process_by_unit(credits, len(touch_files), parts, labeller.write, tasks.RESULT_SCHEMA))
    )

    manifests = []
    for update in updates:
        label_files = [written[number] for number, file in enumerate(touch_files) if file.windows.day == update.day]
        manifests.append(_with_labels(stored[update.day], name, update, label_files))
    if changed := [manifest.day for manifest in manifests if _labels_changed(stored[manifest.day], manifest, name)]:
        say(f"The labels {name} of {describe_days(changed)} have changed with the days that were built again.")
    statistics = [manifest.columns[name] for manifest in manifests if manifest.columns[name].values]
    if outcome_files and statistics and not any(record.min or record.max for record in statistics):
        warn(f"no row has been given a {name}. Do outcomes.{name}.key and its times match those of the events?")
    return manifests


def write_labels(store: Store, name: str, day: date, file: DataFile, labels: pa.Table, run: str) -> str:
    """Writes the labels of a partition's `file`, and returns the new file's name.

    The label file gets the same row groups as `file`, so that the two can be read side by side.
    """
    location = store.labels(name, day) / f"{file.name[:10]}-{run}-{uuid.uuid4().hex[:6]}.parquet"
    with location.create() as stream, pq.ParquetWriter(stream, labels.schema, write_page_checksum=True) as writer:
        start = 0
        for row_count in file.row_groups:
            writer.write_table(labels[start : start + row_count], row_count)
            start += row_count
    return location.name


def _outcome_files(stored: Mapping[date, Manifest], name: str, updates: Sequence[LabelUpdate]) -> list[_OutcomeFile]:
    files = []
    for day, previous_day in sorted({arrival for update in updates for arrival in update.outcome_days}):
        record = stored[day].outcomes[name]
        if stored[day].expired_rows is None:
            parts = [part for part, count in enumerate(record.events) if count]
            files += [_OutcomeFile(record.name, part, day_to_number(previous_day)) for part in parts]
    return files


def _with_labels(
    manifest: Manifest, name: str, update: LabelUpdate, label_files: list[tuple[str, ColumnRecord]]
) -> Manifest:
    """Returns the day's updated manifest. `label_files` has a (name, statistics) pair for each of its data files."""
    files = [
        file.model_copy(update={"labels": file.labels | {name: file_name}})
        for file, (file_name, _) in zip(manifest.files, label_files, strict=True)
    ]
    outcome = manifest.outcomes[name].model_copy(update={"through": update.through, "basis": update.basis})
    return manifest.model_copy(
        update={
            "number": manifest.number + 1,
            "files": files,
            "columns": manifest.columns | combine_columns([{name: statistics} for _, statistics in label_files]),
            "outcomes": manifest.outcomes | {name: outcome},
        }
    )


def _labels_changed(old: Manifest, new: Manifest, name: str) -> bool:
    """Whether the labels differ although no more windows have closed."""
    return old.outcomes[name].through == new.outcomes[name].through and old.columns[name] != new.columns[name]


@dataclass(frozen=True)
class _Labeller:
    """The steps that run on executors, in the order of its methods. Keys are divided into `parts` shuffle units."""

    store: Store
    name: str
    spec: OutcomeSpec
    files: list[_TouchFile]
    parts: int
    run: str

    def read_touches(self, file_number: int, file: _TouchFile) -> Iterator[pa.Table]:
        rows = self.store.read_file(file.windows.day, file.data, [outcome_key_column(self.name), TIME_COLUMN, ROW_ID])
        touches = np.empty(len(rows), TOUCH_RECORD)
        touches["key"] = rows[outcome_key_column(self.name)].fill_null(NO_KEY).to_numpy()
        touches["time"] = rows[TIME_COLUMN].cast(pa.int64()).to_numpy()
        touches["day"] = day_to_number(file.windows.day)
        touches["row_id"] = rows[ROW_ID].to_numpy()
        touches["place"] = (file_number << _ROW_BITS) + np.arange(len(rows))
        yield self._partition_by_key(touches[file.windows.closing_day_numbers(touches["time"]) != NEVER_CLOSES])

    def read_outcomes(self, _: int, file: _OutcomeFile) -> Iterator[pa.Table]:
        chain_files = ChainFiles(self.store.root / "outcomes" / self.name)
        rows = chain_files.read_link(file.link, file.part, list(OUTCOME_RECORD.names or ()))
        outcomes = np.empty(len(rows), OUTCOME_RECORD)
        for column in rows.column_names:
            outcomes[column] = rows[column].to_numpy()
        yield self._partition_by_key(outcomes[outcomes["day"] > file.after_day])

    def attribute(self, _: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        """Yields the credited outcomes, grouped by file. Their `key` is replaced by the credited row's index in it."""
        arrays = list(map(pickle.loads, payloads(ANY_DAY)))
        touches, credits = attribute_outcomes(
            _concatenate(arrays, TOUCH_RECORD),
            _concatenate(arrays, OUTCOME_RECORD),
            self.spec.window_micros,
            self.spec.touch == "first",
        )
        credits["key"] = touches["place"] & (2**_ROW_BITS - 1)
        yield _contributions(split_by_group(credits, touches["place"] >> _ROW_BITS))

    def write(self, file_number: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        file = self.files[file_number]
        if file.through is None:
            return
        rows = self.store.read_file(file.windows.day, file.data, [ROW_ID, TIME_COLUMN])
        closing_days = file.windows.closing_day_numbers(rows[TIME_COLUMN].cast(pa.int64()).to_numpy())
        # Sorted, so that the sums do not depend on the order of the shuffle.
        credits = np.sort(_concatenate(map(pickle.loads, payloads(ANY_DAY)), OUTCOME_RECORD))
        credits = credits[credits["day"] <= closing_days[credits["key"]]]
        sums = np.bincount(credits["key"], weights=credits["value"], minlength=len(rows))
        values = (sums if self.spec.value else sums > 0).astype(np.float32)
        still_open = closing_days > day_to_number(file.through)
        labels = pa.table({ROW_ID: rows[ROW_ID], self.name: pa.array(values, mask=still_open)})
        file_name = write_labels(self.store, self.name, file.windows.day, file.data, labels, self.run)
        yield tasks.pickle_result((file_number, (file_name, describe_column("label", labels[self.name]))))

    def _partition_by_key(self, records: np.ndarray) -> pa.Table:
        records = records[records["key"] != NO_KEY]
        return _contributions(split_by_group(records, records["key"] % self.parts))


def _concatenate(arrays: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Concatenates the arrays that have this dtype, and ignores the others."""
    return np.concatenate([np.empty(0, dtype), *(array for array in arrays if array.dtype == dtype)])


def _contributions(groups: list[tuple[int, np.ndarray]]) -> pa.Table:
    return contribution_table([(unit, day_to_number(ANY_DAY), pickle.dumps(records)) for unit, records in groups])
