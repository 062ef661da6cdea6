"""The one pass that computes every feature. It stages the rows, and counts the ZCH keys and the catalogue's items."""

import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from features.columns.hashing import NO_KEY, hash_composite_ids
from features.columns.ragged import is_list, split_by_group
from features.columns.times import TIME_TYPE, day_from_number
from features.columns.values import Column
from features.config.outcomes import outcome_key_column
from features.config.pipeline import DataPipeline
from features.engine.input_table import InputTable
from features.engine.key_counts import count_keys
from features.engine.timelines import POINTER_TYPE
from features.io.locations import Location
from features.store.manifest import ROW_ID, TIME
from features.store.suppression import SuppressionList, zch_key_columns
from spark_jobs.ingest.rejects import RejectLog
from spark_jobs.ingest.row_chunks import PointInTimeValues, RowChunk, map_selected_rows
from spark_jobs.ingest.selection import RowSelection
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, contribution_table
from spark_jobs.stages.catalogue import item_tallies

STAGED_BATCH_UNIT = -1
"""In place of a unit, marks a pickled `Piece` among the tallies of the tables' parts."""


@dataclass(frozen=True, order=True)
class StagedBatch:
    """The staged rows of one day from one chunk of the input. Pieces sort in the input's order."""

    day: date
    split: int
    ordinal: int
    file: str
    batch: int
    rows: int
    listed: frozenset[str]
    empty: frozenset[str]
    """The features' input columns that have no value in the chunk."""
    nulls: tuple[int, ...]
    """For each stored feature, the rows that had no value."""

    def read(self, staging: Location) -> pa.Table:
        with (staging / self.file).open() as file:
            return pa.Table.from_batches([pa.ipc.open_file(file).get_batch(self.batch)])


def map_units(pipeline: DataPipeline) -> list[tuple[str, int]]:
    return [(name, part) for name, spec in pipeline.zch_tables().items() for part in range(len(spec.layout.parts))]


def compute_and_stage(
    pipeline: DataPipeline, selection: RowSelection, past: PointInTimeValues | None, staging: Location, log: RejectLog
) -> DataFrame:
    work = _Pass(pipeline, selection.events.for_tasks(), staging, selection.item_columns, selection.suppression)
    return map_selected_rows(pipeline, selection, work.run, CONTRIBUTION_SCHEMA, past, log)


@dataclass(frozen=True)
class _Pass:
    pipeline: DataPipeline
    events: InputTable
    staging: Location
    item_columns: list[str]
    suppression: SuppressionList

    def run(self, rows: RowChunk) -> pa.Table:
        raw, features = (
            rows.evaluation.raw,
            self.suppression.in_rows(zch_key_columns(self.pipeline), rows.evaluation.stored()),
        )
        listed = frozenset(field.name for field in features.schema if is_list(field.type))
        empty = frozenset(name for name in self.pipeline.inputs() if raw[name].null_count == len(raw))
        kept = {
            name: self.events.conform(self.events.column(raw, name)) if name in self.events.names else raw[name]
            for name in self.pipeline.source.keep
        }
        columns = dict(zip(features.column_names, features.columns, strict=True)) | dict(rows.evaluation.labels) | kept
        for outcome, spec in self.pipeline.outcomes.items():
            keys = hash_composite_ids([Column.of(raw, own).id() for own in spec.key])
            columns[outcome_key_column(outcome)] = pa.array(keys, mask=keys == NO_KEY)
        for timeline in self.pipeline.timelines.values():
            assert rows.evaluation.past
            found = rows.evaluation.past(rows.evaluation, timeline.clock).cast(POINTER_TYPE)
            columns |= zip(timeline.columns, found.flatten(), strict=True)
        table = pa.table(columns | {TIME: rows.place["time"].cast(TIME_TYPE), ROW_ID: rows.ids})
        absent = np.stack([rows.evaluation.absent(name) for name in self.pipeline.stored])
        output = item_tallies(self.pipeline, rows, self.item_columns)
        place = rows.place
        if name := self.pipeline.source.samples:
            samples = rows.evaluation.holds(name)
            table, absent, place = table.filter(samples), absent[:, samples], place.filter(samples)
        output += self._stage(table, absent, place, listed, empty) if len(table) else []
        return contribution_table(output)

    def _stage(
        self, rows: pa.Table, absent: np.ndarray, place: pa.Table, listed: frozenset[str], empty: frozenset[str]
    ) -> list[tuple[int, int, bytes]]:
        days = place["day"].to_numpy()
        if days.min() != days.max():
            order = np.argsort(days, kind="stable")
            rows, absent, days = rows.take(order), absent[:, order], days[order]
        (batch,) = rows.combine_chunks().to_batches()
        name, first = f"{uuid.uuid4().hex}.arrow", (place["split"][0].as_py(), place["ordinal"][0].as_py())
        units = {unit: number for number, unit in enumerate(map_units(self.pipeline))}
        output = []
        with (self.staging / name).create() as file, pa.ipc.new_file(file, batch.schema) as writer:
            for index, (day, start, size) in enumerate(zip(*np.unique(days, True, return_counts=True), strict=True)):
                part = batch[start : start + size]
                writer.write_batch(part)
                nulls = tuple(np.count_nonzero(own[start : start + size]) for own in absent)
                piece = StagedBatch(
                    day_from_number(day), *first, name, index, len(part), listed, empty, tuple(map(int, nulls))
                )
                output.append((STAGED_BATCH_UNIT, day, pickle.dumps(piece)))
                output += [(units[unit], day, counts) for unit, counts in self._counts(part, piece.day)]
        return output

    def _counts(self, rows: pa.RecordBatch, day: date) -> Iterator[tuple[tuple[str, int], bytes]]:
        for table, spec in self.pipeline.zch_tables().items():
            counts = count_keys(self.pipeline, table, rows, day)
            for part, members in split_by_group(counts, spec.layout.part_of(counts["key"])):
                yield (table, part), members.tobytes()
