"""From a day's raw rows to rows as a partition has them: joins, `where`, labels and features, all in process."""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column, refuse_rows
from features.columns.hashing import hash_composite_ids
from features.columns.ragged import Ragged, as_array, to_mask
from features.config.id_columns import with_normalized_ids
from features.engine.feature_engine import FeatureEngine
from features.engine.row_pipeline import ArrowExecutor, RowPipeline
from features.runtime.errors import RecmillError
from features.sql.evaluation import first_unsupported_part
from features.store.manifest import TIME
from features.store.suppression import SuppressionList, zch_key_columns
from trainer.config.pipeline import Pipeline
from trainer.config.stored_columns import group_keys, numbers
from trainer.data.read_plan import concatenate
from trainer.stream.dead_letter import PLACE, Reject, by_schema, sifted
from trainer.stream.deduplication import SeenEventIds
from trainer.stream.point_in_time import StreamFeatureState
from trainer.stream.side_tables import SideTableCache

MADE = "__made "
"""Begins the name of a column that is done, while the raw ones are still beside it."""
LARGEST_EVENT, LARGEST_LABEL, LARGEST_WEIGHT = 1e15, 1e12, 1e9
"""Past these, one message would make training diverge, and again after every restart."""


def require_plain_sql(pipeline: Pipeline) -> None:
    where, labels = pipeline.data.expressions()
    for expression in filter(None, (where, *labels.values())):
        if part := first_unsupported_part(expression):
            raise RecmillError(
                f'{expression.origin}: only Spark can work out "{part}", and the stream runs without it. '
                "docs/features.md lists the part of Spark SQL that it knows."
            )


class StreamFeaturizer:
    def __init__(
        self,
        pipeline: Pipeline,
        sides: SideTableCache,
        past: Mapping[str, StreamFeatureState],
        suppression: SuppressionList,
        delivered: SeenEventIds,
    ) -> None:
        data, self.delivered = pipeline.data, delivered
        self.data, self.tasks, self.sides, self.past = data, pipeline.tasks, sides, past
        self.row_pipeline = RowPipeline.from_pipeline(data, sides.columns, suppression)
        self.ids = data.id_columns()
        self.counts = Counter[str]()
        """Of rows that were late, or duplicates."""
        joined = set[str]().union(*sides.columns)
        self.fields = {name: user for name, user in data.column_users().items() if name not in joined}
        """Those that messages must bring."""
        self.looking_back = [name for name in data.stored if data.with_dependencies([name]) & past.keys()]
        self.stateless = [name for name in data.stored if name not in self.looking_back]
        self.weights = {*filter(None, [pipeline.weight_column, *(task.sample_weight for task in self.tasks)])}
        self.row_weight, self.wanted = pipeline.weight_column, pipeline.metric_columns

    def rows(self, tables: list[pa.Table], day: date, rejects: list[Reject]) -> pa.Table | None:
        """In order of time, with `PLACE`. A ZCH feature has its keys alone."""
        executor = ArrowExecutor(self.row_pipeline, self.sides.on(day))
        tables = [with_normalized_ids(table, self.ids) for table in tables]
        tables = self._first_deliveries(tables, rejects) if self.data.unique else tables
        for stage in (partial(self.row_pipeline.select, executor), partial(self._stateless, executor)):
            tables = by_schema([own for table in tables for own in sifted(table, stage, rejects)])
        if tables and self.past:
            tables = self._with_past(tables, day)
        tables = [own for table in tables for own in sifted(table, self._completed, rejects) if len(own)]
        return _in_order(concatenate(tables)) if tables else None

    def _first_deliveries(self, tables: list[pa.Table], rejects: list[Reject]) -> list[pa.Table]:
        def with_ids(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
            return rows, hash_composite_ids([Column.of(rows, name).id() for name in self.data.unique])

        found = [own for table in tables for own in sifted(table, with_ids, rejects)]
        kept = [rows.filter(self.delivered.first(keys, rows[TIME].to_numpy())) for rows, keys in found]
        self.counts["duplicates"] += sum(len(keys) for _, keys in found) - sum(map(len, kept))
        return kept

    def _stateless(self, executor: ArrowExecutor, rows: pa.Table) -> pa.Table:
        """With all that can be refused before a row counts as an event."""
        evaluation = self.row_pipeline.feature_engine(rows, self.row_pipeline.evaluate_labels(executor, rows))
        labels = dict(evaluation.labels)
        for name, label in labels.items():
            too_large = abs(label.to_numpy(zero_copy_only=False)) >= LARGEST_LABEL
            refuse_rows(f"label {name}", too_large, "values are too large for the model")
        # As text, since JSON may give a field another type in every message.
        kept = {name: Column.of(rows, name).text(",") for name in self.data.source.keep}
        made = {MADE + name: own for name, own in (evaluation.columns(self.stateless) | labels | kept).items()}
        for name in self.past:
            events = self.row_pipeline.point_in_time_events(evaluation, name)
            made[f"__events {name}"] = as_array(events.to_struct_array())
            cells = Ragged.leaves(events[events.column_names[-1]])
            if pa.types.is_floating(cells.values.type):  # it would spoil its key's later rows too
                huge = cells.keep(to_mask(pc.greater_equal(pc.abs(cells.values), LARGEST_EVENT))).lengths > 0
                refuse_rows(f"feature {name}", huge, "values are too large for the model")
        return _with(rows, made)

    def _with_past(self, tables: list[pa.Table], day: date) -> list[pa.Table]:
        names = [f"__events {name}" for name in self.past]
        every = pa.concat_tables(table.select([TIME, *PLACE, *names]) for table in tables)
        order, values, late = _order(every), {}, 0
        every = every.take(order)
        for name, past in self.past.items():
            events = pa.Table.from_struct_array(every[f"__events {name}"]).append_column("time", every[TIME])
            found, too_late = past.advance(events, day)
            values[f"__past {name}"], late = found.take(np.argsort(order)), max(late, too_late)
        self.counts["late"] += late
        starts = np.cumsum([0, *map(len, tables)])
        return [
            _with(table, {name: own[start : start + len(table)] for name, own in values.items()})
            for table, start in zip(tables, starts, strict=False)
        ]

    def _completed(self, rows: pa.Table) -> pa.Table:
        made = {name.removeprefix(MADE): rows[name] for name in rows.column_names if name.startswith(MADE)}
        evaluation = FeatureEngine(self.data, rows, lambda _, name: rows[f"__past {name}"], self.row_pipeline.decimals)
        done = pa.table(made | evaluation.columns(self.looking_back) | {name: rows[name] for name in (TIME, *PLACE)})
        done = self.row_pipeline.suppression.redact_rows(zch_key_columns(self.data), done)
        is_stored = self.row_pipeline.stored_row_mask(evaluation)
        self._check(done, np.ones(len(rows), bool) if is_stored is None else is_stored)
        return done if is_stored is None else done.filter(is_stored)

    def _check(self, rows: pa.Table, counts: np.ndarray) -> None:
        """What would stop a daily training job must stop only its own message."""
        weighed = {self.row_weight: counts}
        for task in self.tasks:
            counted = np.zeros(len(rows), bool)
            counted[counts] = ~np.isnan(task.labels(rows.select(task.columns).filter(counts)))
            weighed[task.sample_weight] = weighed.get(task.sample_weight, False) | counted
        for name in self.weights:
            weights = numbers(rows, name)
            refuse_rows(
                f"column {name}",
                weighed[name] & ~((weights >= 0) & (weights < LARGEST_WEIGHT)),
                "values are no weights",
            )
        for name in filter(None, [self.wanted.group, *(task.loss.session for task in self.tasks)]):
            group_keys(rows, name)
        if self.wanted.target:
            numbers(rows, self.wanted.target)


def _with(rows: pa.Table, columns: Mapping[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays([*rows.columns, *columns.values()], [*rows.column_names, *columns])


def _order(rows: pa.Table) -> np.ndarray:
    return np.lexsort([rows[name].to_numpy() for name in reversed([TIME, *PLACE])])


def _in_order(rows: pa.Table) -> pa.Table:
    return rows.take(_order(rows)).combine_chunks()
