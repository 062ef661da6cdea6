"""A sample of a pipeline's data, taken through it in this process. Spark starts only for what needs it."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import Column
from features.columns.days import day_from_number, day_numbers, day_span
from features.columns.hashing import NO_KEY
from features.columns.ragged import to_mask
from features.columns.times import parse_event_times
from features.config.id_columns import require_usable_ids
from features.config.source import InputTableSpec
from features.engine.feature_engine import FeatureEngine
from features.engine.fitting import NothingToFit, fit_in_process, ready_to_fit
from features.engine.outcome_reader import OutcomeReader
from features.engine.point_in_time import counted_events, empty_events, scatter_values, values_for_day
from features.engine.tables.opening import open_tables
from features.engine.tables.side_tables import load_side_table, snapshot_before
from features.io.chunk import FileChunk
from features.io.file_listing import list_files
from features.io.locations import Location
from features.io.splits import FileSplit, InputFile
from features.operators.encoding import FittedValues
from features.operators.normalizers import Normalizer
from features.runtime.console import plural, say
from features.runtime.errors import BadValues, RecmillError
from features.sql.evaluation import evaluate_expression, runs_in_arrow
from features.sql.expression import Expression
from features.sql.type_inference import ReadAs
from recmill import environment
from recmill.drafting.day_range import DayRange, days_of_folders, days_of_times
from trainer.config.pipeline import Pipeline

SAMPLE_ROWS = 20_000
SIDE_ROWS = 2_000_000


class DataSample:
    """The first rows of the newest file."""

    def __init__(self, pipeline: Pipeline, stack: ExitStack, verbose: bool) -> None:
        self.data, self.stack, self.verbose, self.warnings = pipeline.data, stack, verbose, list[str]()
        source = self.data.source
        specs: dict[str, InputTableSpec] = {"source": source}
        specs |= {f"outcomes.{name}": spec for name, spec in self.data.outcomes.items()}
        self.files = {setting: self._files(spec, setting, SAMPLE_ROWS) for setting, spec in specs.items()}
        newest = max(self.files["source"], key=lambda file: (file.day or date.min, file.name))
        sides = [
            snapshot_before(date.max, self._files(j, f"source.joins.{n}", SIDE_ROWS))
            for n, j in enumerate(source.joins)
        ]
        self.events, side_sources = open_tables(self.data, [[newest], *sides], self.files)
        self.origin = source.table or newest.location

        chunk = next(self.events.read(FileSplit.whole(newest), list(self.events.names)), None)
        if chunk is None or not len(chunk.positions):
            raise RecmillError(f"{self.origin} has no rows.")
        joined = {name: side.locate_error for side in side_sources for name in side.types}
        self.chunk = replace(chunk, joined=joined).take(np.arange(min(SAMPLE_ROWS, len(chunk.positions))))
        self.decimals = {name: own.layout.decimal for own in (self.events, *side_sources) for name in own.types}
        self.sides = [load_side_table(n, source.joins[n], side, SIDE_ROWS) for n, side in enumerate(side_sources)]
        for name in self.data.outcomes:
            self._try_outcome(name)

    def _try_outcome(self, name: str) -> None:
        data, files = self.data, self.files[f"outcomes.{name}"]
        own = [each for each in data.point_in_time if data.outcome_of(each) == name]
        ready = [
            each
            for each in own
            if not any(data.features[n].needs_fit for n in data.with_dependencies(data.dependencies(each)))
        ]
        OutcomeReader.open(data, name, own, files, {})
        next(OutcomeReader.open(data, name, ready, files, {}).read(FileSplit.whole(files[-1])), None)

    def days(self) -> DayRange | None:
        """Of all the source's files. None if its rows have no day of their own."""
        source, files, events = self.data.source, self.files["source"], self.events
        if source.by_folder or not source.time:
            return days_of_folders(files)
        found = days_of_times(
            files, events.layout, events.header_names, source.time, source.timezone, source.time_format
        )
        return replace(found, sampled=True) if found and source.read_by_spark else found

    @cached_property
    def spark(self) -> Any:
        environment.require_spark()
        from spark_jobs.runtime.session import job_settings, launched_session

        say("Starting Spark, for the parts of this pipeline that need it.")
        spark = self.stack.enter_context(launched_session("local[1]", self.verbose))
        self.stack.enter_context(job_settings(spark, self.data.source.timezone))
        return spark

    def _files(self, spec: InputTableSpec, setting: str, limit: int) -> list[InputFile]:
        if not spec.read_by_spark:
            return list_files(str(spec.path), f"{setting}.path")
        spark = self.spark
        from spark_jobs.ingest.materialize_source import materialize_table

        return materialize_table(
            spark, spec, setting, Location.of(self.stack.enter_context(tempfile.TemporaryDirectory())), limit
        )

    def compute(self) -> tuple[pa.Table, pa.Table]:
        """The features, and the labels and kept columns, of the rows that `where` keeps, less any bad ones allowed."""
        allowed, rejected = self.data.source.max_rejects * len(self.chunk.positions), len(self.chunk.broken)
        while True:
            chunk = self.chunk
            try:
                chunk = self._selected(chunk)
                result = self._features(chunk.table)
            except BadValues as error:
                rejected += len(error.rows)
                if rejected > allowed:
                    with chunk.blame():
                        raise
                self.chunk = self.chunk.take(
                    np.flatnonzero(~np.isin(self.chunk.positions, chunk.positions[error.rows]))
                )
            else:
                self.warnings += [f"{plural(rejected, 'bad row')} of the sample would be rejected."] * bool(rejected)
                return result

    def _selected(self, chunk: FileChunk) -> FileChunk:
        table = chunk.table
        for side in self.sides:
            table = side.attach(table)
        chunk, where = replace(chunk, table=table), self.data.expressions()[0]
        kept = np.flatnonzero(to_mask(self._evaluate(where, table, "flag"))) if where else np.arange(len(table))
        if not len(kept):
            raise RecmillError(f"source.where keeps none of the first {plural(len(table), 'row')}.")
        return chunk.take(kept)

    def _evaluate(self, expression: Expression, table: pa.Table, result: ReadAs) -> pa.Array:
        columns = {name: Column.of(table, name, self.decimals[name]) for name in expression.columns}
        typed = self.data.typed_columns()
        if runs_in_arrow(expression):
            return evaluate_expression(expression, columns, len(table), result, typed=typed)
        spark = self.spark
        from spark_jobs.ingest.spark_executor import evaluate_in_spark

        return evaluate_in_spark(spark, expression, columns, len(table), result, typed)

    def _features(self, table: pa.Table) -> tuple[pa.Table, pa.Table]:
        data, source, labels = self.data, self.data.source, {}
        require_usable_ids(table, data.id_columns())
        for name, expression in data.expressions()[1].items():
            labels[name] = self._evaluate(expression, table, "number")
            Column(f"of label {name}", labels[name]).refuse_rows(
                to_mask(labels[name].is_null()) & (not data.null_labels),
                "are null",
                "Drop those rows with source.where. With model.tasks, a null leaves the row out of that task alone.",
            )
        times = pa.repeat(day_span(date(2000, 1, 1), source.timezone)[0], len(table))
        if source.time:
            times = parse_event_times(
                column := Column.of(table, source.time), source.timezone, source.time_format
            ).cast(pa.int64())
            column.refuse_rows(
                to_mask(times.is_null()), "are missing", f"To drop them, set `where: {source.time} is not null`."
            )

        def past(evaluation: FeatureEngine, name: str) -> pa.Array:
            return _within_sample(evaluation, name, times, source.timezone)

        while ready := ready_to_fit(data):
            evaluation = FeatureEngine(data, table, past, self.decimals, labels)
            data = data.with_fitted({name: self._fit(evaluation, name) for name in ready})
        kept = {name: Column.of(table, name).array for name in source.keep}
        evaluation = FeatureEngine(data, table, past, self.decimals, labels)
        found = evaluation.stored(), pa.table(labels | kept)
        if not source.samples:
            return found
        if not (samples := evaluation.holds(source.samples)).any():  # as a count of earlier events well may
            self.warnings.append(f"{source.samples} holds for no row of the sample, so these figures are of all rows.")
            return found
        return found[0].filter(samples), found[1].filter(samples)

    def _fit(self, evaluation: FeatureEngine, name: str) -> FittedValues:
        try:
            return fit_in_process(evaluation, name)
        except NothingToFit:
            if (
                not self.data.with_dependencies([name]) & self.data.point_in_time.keys()
            ):  # which one day's rows may well leave empty
                self.warnings.append(f"{name} has no values to fit on in the sample.")
            return FittedValues(normalizer=Normalizer(method="log1p"))


def _within_sample(evaluation: FeatureEngine, name: str, times: pa.Array, zone: str) -> pa.Array:
    """A point-in-time feature, as if the sample were all the events there are."""
    feature, rows = evaluation.features.point_in_time[name], evaluation.events(name).append_column("time", times)
    keyed, days = np.flatnonzero(rows["key"].to_numpy() != NO_KEY), day_numbers(times, zone).to_numpy()
    state, found, order = empty_events(feature), list[pa.Array](), [keyed[:0]]
    for day, own in split_by_group(keyed, days[keyed]):
        found += values_for_day(feature, state, rows.take(own), day_from_number(day), zone)
        state = pa.concat_tables([state, counted_events(rows.take(own))])
        order.append(own)
    return scatter_values(found, np.concatenate(order), len(rows))
