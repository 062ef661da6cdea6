"""Gives a pass the whole of the rows that Spark selected, chunk by chunk, ready for computing features."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from features.columns.column import Column, refuse_rows
from features.columns.days import day_from_number
from features.columns.ragged import to_mask
from features.config.id_columns import require_usable_ids
from features.config.pipeline import DataPipeline
from features.engine.feature_engine import FeatureEngine
from features.engine.input_table import InputTable
from features.io.chunk import FileChunk
from features.io.splits import FileSplit
from spark_jobs.ingest.event_reader import INDEX_SCHEMA
from spark_jobs.ingest.rejects import BadRow, RejectLog, skip_bad_rows
from spark_jobs.ingest.selection import DirectReader, RowSelection
from spark_jobs.runtime import tasks

PointInTimeValues = Callable[[str, int, np.ndarray], pa.Array]
"""A point-in-time feature's values, by its name, a split and the ordinals of rows."""


@dataclass(frozen=True)
class RowChunk:
    evaluation: FeatureEngine
    place: pa.Table
    """The columns of `PLACE`."""
    ids: np.ndarray


def map_selected_rows(
    pipeline: DataPipeline,
    selection: RowSelection,
    work: Callable[[RowChunk], pa.Table],
    schema: pa.Schema,
    past: PointInTimeValues | None = None,
    log: RejectLog | None = None,
) -> DataFrame:
    """The tables that `work` gives. It is called again without any rows that it refuses, if that is allowed."""
    events = selection.events
    others = (selection.joined, selection.label_numbers, selection.item_columns)
    reader = _Reader(pipeline, events.for_tasks(), events.splits, *others, work, past, log)
    if direct := selection.direct:
        spark = selection.rows.sparkSession
        return tasks.map_items(spark, reader.splits, direct.tasks, partial(reader.run_directly, direct), schema)
    return tasks.map_arrow(selection.rows, reader.run, schema)


@dataclass(frozen=True)
class _Reader:
    pipeline: DataPipeline
    events: InputTable
    splits: list[FileSplit]
    joined: Mapping[str, InputTable]
    label_numbers: list[str]
    item_columns: list[str]
    work: Callable[[RowChunk], pa.Table]
    past: PointInTimeValues | None
    log: RejectLog | None

    @property
    def columns(self) -> list[str]:
        names = [*self.pipeline.inputs(), *self.pipeline.source.keep, *self.label_numbers, *self.item_columns]
        names += [name for outcome in self.pipeline.outcomes.values() for name in outcome.key]
        return [name for name in dict.fromkeys(names) if name not in self.joined]

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        for (number,), runs in groupby(tasks.split_into_runs(batches, "split"), key=lambda run: run[0]):
            chunks = self.events.read(self.splits[number], self.columns)
            yield from self._split(number, _reunite(chunks, (batch for _, batch in runs)))

    def run_directly(self, direct: DirectReader, number: int, split: FileSplit) -> Iterator[pa.Table]:
        return self._split(number, direct.read(number, split, self.columns))

    def _split(self, number: int, pairs: Iterable[tuple[FileChunk, pa.Table]]) -> Iterator[pa.Table]:
        logged, columns = [], self.columns
        for chunk, chosen in pairs:
            given = chosen.columns[len(INDEX_SCHEMA) + len(self.pipeline.prompt_labels) :]
            raw = {name: chunk.table[name] for name in columns} | dict(zip(self.joined, given, strict=True))
            sides = {name: side.place_of for name, side in self.joined.items()}
            chunk, rejects = (
                replace(chunk, table=pa.table(raw or {"": chosen["ordinal"]}), joined=sides),
                list[BadRow](),
            )
            _, result = skip_bad_rows(
                chunk, self.events.tolerant, partial(self._attempt, number, chunk, chosen), rejects
            )
            logged += [(chosen["day"][np.searchsorted(chunk.positions, r.position)].as_py(), r) for r in rejects]
            if result is not None:
                yield result
        if self.log:
            self.log.write((number, "whole"), logged)

    def _attempt(self, split: int, chunk: FileChunk, chosen: pa.Table, kept: np.ndarray) -> pa.Table:
        pipeline, raw = self.pipeline, chunk.take(kept).table
        chosen = chosen if len(kept) == len(chosen) else chosen.take(kept)
        require_usable_ids(raw, [*self.events.ids, *(name for name, side in self.joined.items() if name in side.ids)])
        for name in self.label_numbers:
            self.events.column(raw, name).exact_number()
        fix = f"To drop them, set `where: {pipeline.source.time} is not null`."
        refuse_rows(f"column {pipeline.source.time}", to_mask(chosen["time"].is_null()), "rows have no time", fix)
        labels = {}
        for name, values in zip(pipeline.prompt_labels, chosen.columns[len(INDEX_SCHEMA) :], strict=False):
            label = values.to_numpy().astype(np.float32)
            if (bad := np.isinf(label) if pipeline.null_labels else ~np.isfinite(label)).any():
                day = day_from_number(chosen["day"][int(bad.argmax())].as_py())
                fix = f"The first is on {day}. Drop such rows with source.where, or give a value with coalesce(…, 0)."
                fix += " With model.tasks, a null leaves the row out of that task alone." * (not pipeline.null_labels)
                refuse_rows(f"label {name}", bad, "rows give null, or no finite number", fix)
            labels[name] = pa.array(label, from_pandas=True)

        ordinals, past = chosen["ordinal"].to_numpy(), self.past
        decimals = dict.fromkeys(raw.column_names, self.events.layout.decimal)
        decimals |= {name: side.layout.decimal for name, side in self.joined.items()}
        evaluation = FeatureEngine(
            pipeline, raw, (lambda _, name: past(name, split, ordinals)) if past else None, decimals, labels
        )
        for name in (name for own in pipeline.outcomes.values() for name in own.key if self.events.tolerant):
            Column.of(raw, name).id()
        for name in pipeline.past if self.events.tolerant else ():  # every pass must refuse the same rows
            if not any(pipeline.features[each].needs_fit for each in pipeline.upstream(pipeline.feeders(name))):
                evaluation.events(name)
        if self.events.tolerant and not self.log:
            # A row that the fused pass will reject must not count for a fit, or in a later row's history.
            waiting = {
                name for name, feature in pipeline.features.items() if feature.needs_fit or name in pipeline.past
            }
            evaluation.stored([name for name in pipeline.stored if not pipeline.upstream([name]) & waiting])
        return self.work(
            RowChunk(evaluation, chosen.select(INDEX_SCHEMA.names), self.splits[split].first_row_id + ordinals)
        )


def _reunite(chunks: Iterable[FileChunk], chosen: Iterator[pa.RecordBatch]) -> Iterator[tuple[FileChunk, pa.Table]]:
    """Pairs each chunk of a split, cut to the rows that Spark kept, with what Spark made of those rows."""
    held, start = pa.Table.from_batches([next(chosen)]), 0
    for chunk in chunks:
        stop = start + len(chunk.positions)
        while (not len(held) or held["ordinal"][-1].as_py() < stop) and (batch := next(chosen, None)) is not None:
            held = pa.concat_tables([held, pa.Table.from_batches([batch])])
        ordinals = held["ordinal"].to_numpy()
        if (np.diff(ordinals, prepend=start - 1) <= 0).any():
            raise RuntimeError(f"Spark gave the rows of {chunk.origin} out of order.")
        if count := int(np.searchsorted(ordinals, stop)):
            yield chunk.take(ordinals[:count] - start), held[:count].combine_chunks()
        held, start = held[count:], stop
    if len(held):
        raise RuntimeError("A file gave fewer rows when it was read again.")
