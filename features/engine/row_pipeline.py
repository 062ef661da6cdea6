"""The steps from raw events to stored rows, defined once for the Spark job, the stream and `recmill check`.

1. `select` joins the side tables, drops forgotten ids and those outside `source.sample`, and applies `source.where`.
2. `evaluate_labels` runs the labels' SQL.
3. `feature_engine` checks the ids and the labels, and returns an engine over the rows.
4. `stored_features`, `point_in_time_events` and `stored_row_mask` take from that engine what is to be stored.

The first two steps run on a `RowExecutor`: Spark's in the feature job, where the rows are a DataFrame of just the
columns that those steps read, and `ArrowExecutor` elsewhere. The others always run on Arrow tables, in process.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from features.columns.column import Column, refuse_rows
from features.columns.days import day_from_number, day_span
from features.columns.ragged import to_mask
from features.columns.side_table import SideTable
from features.columns.times import parse_event_times
from features.config.feature_set import FeatureSet
from features.config.id_columns import require_usable_ids
from features.config.pipeline import DataPipeline
from features.config.source import SampleSpec, SourceSpec
from features.engine.feature_engine import FeatureEngine, PointInTimeLookup
from features.io.chunk import FileChunk
from features.sql.evaluation import evaluate_expression
from features.sql.expression import Expression
from features.sql.type_inference import ReadAs
from features.store.suppression import SuppressionList, rows_to_keep, zch_key_columns

Rows = TypeVar("Rows")
Values = TypeVar("Values", covariant=True)


class RowExecutor(Protocol[Rows, Values]):
    """Runs joins and SQL on one kind of table, `Rows`, whose columns are `Values`."""

    def join_side_tables(self, rows: Rows) -> Rows:
        """Left-joins every side table, in the order of `source.joins`."""

    def filter_ids(self, rows: Rows, forgotten: Mapping[str, np.ndarray], sample: SampleSpec | None) -> Rows:
        """Keeps the rows that are in the sample and have no forgotten id. `forgotten` has the keys of each column."""

    def filter(self, rows: Rows, condition: Expression) -> Rows:
        """Keeps the rows for which the condition is true."""

    def evaluate_number(self, rows: Rows, expression: Expression) -> Values:
        """Returns a double, or null, for each row."""


@dataclass(frozen=True)
class RowPipeline:
    """The steps that each raw row goes through. With only `features`, as in scoring, no row is dropped or labelled."""

    features: FeatureSet
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    """Each raw column's decimal mark, which is that of the table that it comes from."""
    id_columns: Collection[str] = ()
    typed_columns: Collection[str] = ()
    """The columns that hold a time or a number. In them, SQL's `is null` is true for text such as `NA`."""
    forgotten: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The keys of the forgotten ids in each raw column. Rows that have one are dropped."""
    suppression: SuppressionList = field(default_factory=SuppressionList)
    """The list by which forgotten ids are redacted from the rows that are kept."""
    id_sample: SampleSpec | None = None
    """`source.sample`, which keeps all rows of a share of the ids."""
    where: Expression | None = None
    labels: Mapping[str, Expression] = field(default_factory=dict)
    allows_null_labels: bool = False
    store_condition: str | None = None
    """`source.samples`: the feature that tells which rows are stored. The others are only point-in-time events."""

    @classmethod
    def from_pipeline(
        cls, pipeline: DataPipeline, side_columns: Sequence[Collection[str]], suppression: SuppressionList
    ) -> "RowPipeline":
        """Builds the steps of a pipeline. `side_columns` has the columns that each join's table adds."""
        source = pipeline.source
        decimals: dict[str, str | None] = dict.fromkeys(pipeline.column_users(), source.decimal)
        for join, columns in zip(source.joins, side_columns, strict=True):
            decimals |= dict.fromkeys(columns, join.decimal)
        where, labels = pipeline.expressions()
        return cls(
            features=pipeline,
            decimals=decimals,
            id_columns=list(pipeline.id_columns()),
            typed_columns=pipeline.typed_columns(),
            forgotten=suppression.keys_by_column(pipeline),
            suppression=suppression,
            id_sample=source.sample,
            where=where,
            labels=labels,
            allows_null_labels=pipeline.null_labels,
            store_condition=source.samples,
        )

    def select(self, executor: RowExecutor[Rows, Values], rows: Rows) -> Rows:
        """Returns the rows that are kept, with the columns of their side tables."""
        rows = executor.join_side_tables(rows)
        rows = executor.filter_ids(rows, self.forgotten, self.id_sample)
        return executor.filter(rows, self.where) if self.where else rows

    def evaluate_labels(self, executor: RowExecutor[Rows, Values], rows: Rows) -> dict[str, Values]:
        """Returns the labels of selected rows. Outcomes are left out, as they are filled in later."""
        return {name: executor.evaluate_number(rows, expression) for name, expression in self.labels.items()}

    def feature_engine(
        self,
        rows: pa.Table,
        labels: Mapping[str, pa.Array],
        point_in_time_values: PointInTimeLookup | None = None,
        days: pa.Array | None = None,
    ) -> FeatureEngine:
        """Returns an engine over selected rows, with the `labels` cast to float32 as they are stored.

        Raises `BadValues` for unusable ids and labels. `days` has each row's day number, for that error's message.
        """
        require_usable_ids(rows, self.id_columns)
        stored_labels = {name: self._stored_label(name, values, days) for name, values in labels.items()}
        return FeatureEngine(self.features, rows, point_in_time_values, self.decimals, stored_labels)

    def stored_features(self, engine: FeatureEngine, names: list[str] | None = None) -> pa.Table:
        """Returns the named features, or all stored ones, as partitions hold them and without forgotten ids."""
        return self.suppression.redact_rows(zch_key_columns(self.features), engine.stored(names))

    def point_in_time_events(self, engine: FeatureEngine, name: str) -> pa.Table:
        """Returns each row as an event of a point-in-time feature, without forgotten ids."""
        return self.suppression.redact_events(self.features.table_of(name), engine.events(name))

    def stored_row_mask(self, engine: FeatureEngine) -> np.ndarray | None:
        """Returns a mask of the rows to store and train on, or None if the pipeline takes all."""
        return engine.positive_mask(self.store_condition) if self.store_condition else None

    def _stored_label(self, name: str, values: pa.Array, days: pa.Array | None) -> pa.Array:
        with np.errstate(over="ignore"):
            label = values.to_numpy(zero_copy_only=False).astype(np.float32)
        is_bad = np.isinf(label) if self.allows_null_labels else ~np.isfinite(label)
        if is_bad.any():
            fix = "Drop such rows with source.where, or give a value with coalesce(…, 0)."
            if days is not None:
                fix = f"The first is on {day_from_number(days[int(is_bad.argmax())].as_py())}. {fix}"
            if not self.allows_null_labels:
                fix += " With model.tasks, a null only leaves the row out of that task."
            refuse_rows(f"label {name}", is_bad, "rows give null, or no finite number", fix)
        return pa.array(label, from_pandas=True)


@dataclass(frozen=True)
class ArrowExecutor:
    """A `RowExecutor` in this process, with the side tables in memory."""

    row_pipeline: RowPipeline
    side_tables: Sequence[SideTable]
    evaluate_sql: Callable[..., pa.Array] = evaluate_expression
    """The SQL evaluator. The default supports a subset of Spark SQL. A replacement takes the same arguments."""

    def join_side_tables(self, rows: pa.Table) -> pa.Table:
        for side_table in self.side_tables:
            rows = side_table.attach(rows)
        return rows

    def filter_ids(self, rows: pa.Table, forgotten: Mapping[str, np.ndarray], sample: SampleSpec | None) -> pa.Table:
        keep = rows_to_keep(rows, forgotten, sample)
        return rows if keep.all() else rows.filter(keep)

    def filter(self, rows: pa.Table, condition: Expression) -> pa.Table:
        return rows.filter(to_mask(self._evaluate(rows, condition, "flag")))

    def evaluate_number(self, rows: pa.Table, expression: Expression) -> pa.Array:
        return self._evaluate(rows, expression, "number")

    def _evaluate(self, rows: pa.Table, expression: Expression, result: ReadAs) -> pa.Array:
        columns = {name: Column.of(rows, name, self.row_pipeline.decimals[name]) for name in expression.columns}
        return self.evaluate_sql(expression, columns, len(rows), result, typed=self.row_pipeline.typed_columns)


def columns_after_selection(pipeline: DataPipeline) -> list[str]:
    """Returns the raw columns that are still needed once rows are selected and labelled."""
    outcome_keys = [name for outcome in pipeline.outcomes.values() for name in outcome.key]
    return list(dict.fromkeys([*pipeline.inputs(), *pipeline.source.keep, *outcome_keys]))


def parse_times(source: SourceSpec, chunk: FileChunk, day: date) -> pa.Array:
    """Returns each row's time in microseconds, or null. Without a time column, all rows are at the start of `day`."""
    if source.time is None:
        return pa.repeat(day_span(day, source.timezone)[0], len(chunk.positions))
    return parse_event_times(Column.of(chunk.table, source.time), source.timezone, source.time_format).cast(pa.int64())


def require_times(source: SourceSpec, times: pa.Array) -> None:
    """Raises `BadValues` for selected rows that have no time."""
    fix = f"To drop them, set `where: {source.time} is not null`."
    refuse_rows(f"column {source.time}", to_mask(times.is_null()), "rows have no time", fix)
