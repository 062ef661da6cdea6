"""Reads an outcome's table: each event's key, value, time and arrival, and what it gives point-in-time features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.days import day_numbers, day_to_number
from features.columns.hashing import NO_KEY, hash_composite_ids, hash_ids
from features.columns.ragged import as_array, to_mask
from features.columns.times import SECOND, parse_event_times
from features.config.id_columns import require_usable_ids
from features.config.pipeline import DataPipeline
from features.config.source import FileLayout
from features.engine.feature_engine import FeatureEngine
from features.engine.input_table import InputTable
from features.io.chunk import FileChunk
from features.io.reader import FileReader, require_column
from features.io.splits import FileSplit, InputFile
from features.runtime.errors import RecmillError
from features.sql.evaluation import evaluate_expression
from features.store.suppression import rows_to_keep

EVENTS_PREFIX = "events "
"""Begins the name of a column that has a point-in-time feature's."""


def key_part_column(position: int) -> str:
    """The key of one part of an outcome's key, by which an id that is to be forgotten is found."""
    return f"key{position}"


@dataclass(frozen=True)
class OutcomeReader:
    """`features` are the point-in-time ones to be given events. `dropped` has keys of ids, by the events' column."""

    pipeline: DataPipeline
    name: str
    features: Sequence[str]
    source: InputTable
    dropped: Mapping[str, np.ndarray]

    @classmethod
    def open(
        cls,
        pipeline: DataPipeline,
        name: str,
        features: Sequence[str],
        files: list[InputFile],
        dropped: Mapping[str, np.ndarray],
    ) -> "OutcomeReader":
        spec, setting = pipeline.outcomes[name], f"outcomes.{name}"
        named: dict[str, Sequence[str | None]] = {
            "time": [spec.time],
            "arrived": [spec.arrived],
            "value": [spec.value],
            "unique": spec.unique,
        }
        named |= {"where": spec.filter.columns if spec.filter else []}
        users = {column: f"{setting}.{key}" for key, own in named.items() for column in own if column}
        users |= {column: f"features.{each}" for each in features for column in pipeline.outcome_inputs(each)}
        # Or a sample's rows would be set against everybody's outcomes.
        users |= (
            {sample.by: "source.sample.by"} if features and (sample := pipeline.source.sample) and sample.by else {}
        )
        # A column of the key goes by the events' name for it, as features know it by that.
        users, names = users | dict.fromkeys(spec.key, f"{setting}.key"), {own: own for own in users} | spec.key
        layout = FileLayout(null_values=spec.null_values, decimal=spec.decimal) if spec.read_by_spark else spec
        available = FileReader(files[-1], layout, names.values()).schema.names
        try:
            for column, user in users.items():
                require_column(names[column], available, user)
        except RecmillError as error:
            raise RecmillError(f"{files[-1].location}: {error}") from None
        ids = {column: rules for column, rules in pipeline.id_columns().items() if column in names}
        source = InputTable(layout, [], list(names.values()), names, {}, users, False, ids)
        return cls(pipeline, name, features, source, {own: keys for own, keys in dropped.items() if own in names})

    def read(self, split: FileSplit) -> Iterator[pa.Table]:
        """`day` is the number of the day on which an event `arrived`, and `ordinal` its place in the split."""
        ordinal = 0
        for whole_chunk in self.source.read(split, list(self.source.names)):
            with whole_chunk.blame():
                kept = self._kept(whole_chunk.table)
            if len(kept):
                with (chunk := whole_chunk.take(kept)).blame():
                    yield self._events(chunk, split.file).append_column("ordinal", pa.array(ordinal + kept))
            ordinal += len(whole_chunk.positions)

    def _kept(self, rows: pa.Table) -> np.ndarray:
        where, kept = self.pipeline.outcomes[self.name].filter, np.ones(len(rows), bool)
        if where:
            kept &= to_mask(
                evaluate_expression(where, {n: self.source.column(rows, n) for n in where.columns}, len(rows), "flag")
            )
        return np.flatnonzero(kept & rows_to_keep(rows, self.dropped, self.pipeline.source.sample))

    def _events(self, chunk: FileChunk, file: InputFile) -> pa.Table:
        spec, rows, zone = self.pipeline.outcomes[self.name], chunk.table, self.pipeline.source.timezone

        def times_of(name: str) -> np.ndarray:
            found = parse_event_times(column := Column.of(rows, name), zone, spec.time_format).cast(pa.int64())
            column.refuse_rows(to_mask(found.is_null()), "are missing", f"Drop them with outcomes.{self.name}.where.")
            return np.asarray(found.to_numpy())

        times = times_of(spec.time)
        arrived = np.maximum(times, times_of(spec.arrived)) if spec.arrived else times
        if file.day:
            opened = datetime.combine(file.day, time(file.hour or 0), ZoneInfo(zone))
            arrived, days = (
                np.maximum(arrived, int(opened.timestamp()) * SECOND),
                pa.repeat(day_to_number(file.day), len(rows)),
            )
        else:
            days = day_numbers(pa.array(arrived), zone)
        values = np.ones(len(rows))
        if spec.value:
            numbers = (column := self.source.column(rows, spec.value)).number()
            column.refuse_rows(to_mask(numbers.is_null()), "are missing", f"Drop them with outcomes.{self.name}.where.")
            values = numbers.to_numpy()
            column.refuse_rows(abs(values) > 1e30, "are too large for a label", "Mend the data.")

        require_usable_ids(rows, self.source.ids)
        ids, same = ([Column.of(rows, name).id() for name in own] for own in (spec.key, spec.unique))
        columns = {"key": hash_composite_ids(ids), "time": times, "arrived": arrived, "day": days.cast(pa.int64())}
        columns |= {"value": values, "id": hash_composite_ids(same) if same else np.full(len(rows), NO_KEY)}
        columns |= {key_part_column(position): hash_ids(own) for position, own in enumerate(ids)}
        decimals = dict.fromkeys(rows.column_names, spec.decimal)
        evaluation = FeatureEngine(self.pipeline, rows, None, decimals, {self.name: pa.array(values)})
        for name in self.features:
            columns[EVENTS_PREFIX + name] = as_array(evaluation.events(name, of_outcome=True).to_struct_array())
        return pa.table(columns)
