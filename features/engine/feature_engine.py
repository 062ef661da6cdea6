"""The fused pass: computes features over one table of raw rows, each once, and only those asked for."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column, blame_parent_rows
from features.columns.hashing import hash_composite_ids
from features.columns.ragged import Ragged, to_mask
from features.columns.values import to_plain_array
from features.config.feature_set import FeatureSet
from features.operators.base import FEATURE_PREFIX
from features.operators.point_in_time.history import HistoryFeature
from features.runtime.errors import BadValues, RecmillError
from features.sql.evaluation import evaluate_expression


@dataclass(frozen=True)
class ComputedFeature:
    """A feature before its encoding. For a sequence, the columns have a row for each step."""

    inputs: list[Column]
    column: Column
    steps: np.ndarray | None
    """How many steps each row has."""

    @contextmanager
    def by_row(self) -> Iterator[None]:
        if self.steps is None:
            yield
        else:
            with blame_parent_rows(np.repeat(np.arange(len(self.steps)), self.steps), len(self.steps)):
                yield

    def in_rows(self, array: pa.Array, flat: bool = False) -> pa.Array:
        if self.steps is None:
            return array
        cells = Ragged.of(array)
        return Ragged(Ragged(cells.values, cells.lengths, not flat).to_arrow(), self.steps, True).to_arrow()


@dataclass(eq=False)
class FeatureEngine:
    """`past` gives a point-in-time feature's values, by its name, when they are first needed.

    `context` has one row that stands for all of these: the columns that `raw` lacks, and the features in `shared`.
    """

    features: FeatureSet
    raw: pa.Table
    past: Callable[["FeatureEngine", str], pa.Array] | None = None
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    labels: Mapping[str, pa.Array] = field(default_factory=dict)
    context: "FeatureEngine | None" = None
    shared: Collection[str] = ()

    _computed: dict[str, ComputedFeature] = field(default_factory=dict, init=False)
    _completed: dict[str, Ragged] = field(default_factory=dict, init=False)
    _absent: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def computed(self, name: str) -> ComputedFeature:
        if name not in self._computed:
            self._computed[name] = self._compute(name)
        return self._computed[name]

    def stored(self, names: list[str] | None = None) -> pa.Table:
        """The features as partitions hold them. A ZCH feature gives its keys; rows need a map."""
        return pa.table(self.columns(names))

    def columns(self, names: list[str] | None = None) -> dict[str, pa.Array]:
        columns, groups = {}, dict[str, tuple[str, np.ndarray]]()
        for name in self.features.stored if names is None else names:
            feature, computed, values = self.features.features[name], self.computed(name), self._values(name)
            with computed.by_row():
                encoded = feature.encode(values, computed.column)
                weights = feature.weights(computed.inputs) if feature.is_weighted else None
            columns[feature.column(name)] = computed.in_rows(
                encoded, isinstance(feature, HistoryFeature) and feature.is_flat
            )
            if weights is not None:
                weights = weights.fill_empty(pa.array([1.0])) if feature.default_id else weights
                columns[f"{name}__weight"] = computed.in_rows(
                    weights.holding(weights.values.cast(pa.float32())).to_arrow()
                )
            if feature.sequence and feature.sequence.group and computed.steps is not None:
                first, steps = groups.setdefault(feature.sequence.group, (name, computed.steps))
                _require_aligned(f"feature {name}", computed.steps, first, steps)
        return columns

    def absent(self, name: str) -> np.ndarray:
        """The rows that have no value, or no steps, before any default."""
        self._values(name)
        return self._absent[name]

    def holds(self, name: str) -> np.ndarray:
        """The rows for which a feature of one number is over 0."""
        values = self._values(name)
        return values.keep(to_mask(pc.greater(values.values, 0))).lengths > 0

    def keys(self, name: str) -> np.ndarray:
        """Each row's key for a point-in-time feature."""
        return hash_composite_ids([self._column(name, reference).id() for reference in self.features.past[name].by])

    def events(self, name: str, of_outcome: bool = False) -> pa.Table:
        """What each row leaves for later rows: its `key`, whether it is `counted`, and the feature's payload.

        If it reads an outcome, the rows `of_outcome` bring the values, and the others at most a rate's divisor.
        """
        feature, rows, outcome = self.features.past[name], len(self.raw), self.features.outcome_of(name)
        if outcome and not (of_outcome and feature.of):
            if feature.of:
                payload = feature.event_payload([Column("", pa.nulls(rows, pa.string()))] * len(feature.input), rows)
            else:
                sums = self.labels[outcome] if of_outcome else np.zeros(rows)
                payload = {"count": np.full(rows, float(not of_outcome)), "sum": sums}
            counts = np.full(rows, of_outcome or (feature.type == "rate" and not feature.of))
            return pa.table({"key": self.keys(name), "counted": counts} | payload)

        def column(reference: str) -> Column:
            return (
                Column(reference, self.labels[reference]) if reference in self.labels else self._column(name, reference)
            )

        counted = pa.repeat(True, rows)
        if feature.filter:
            counted = evaluate_expression(
                feature.filter, {each: column(each) for each in feature.filter.columns}, rows, "flag"
            )
        inputs = []
        for reference in feature.inputs:
            feeder = None if reference in self.labels else self.features.input_feeder(name)
            if feeder and self.features.owner(name) == self.features.owner(feeder):
                own = self.computed(feeder).column  # from before the encoding, which the history applies itself
            else:
                own = self._column(name, FEATURE_PREFIX + feeder) if feeder else column(reference)
            inputs.append(own.holding(pc.if_else(counted, own.array, None)))
        return pa.table({"key": self.keys(name), "counted": to_mask(counted)} | feature.event_payload(inputs, rows))

    def _column(self, name: str, reference: str, as_steps: bool = False) -> Column:
        feeder = self.features.feeder(name, reference)
        if self.context and (feeder in self.shared if feeder else reference not in self.raw.column_names):
            return self.context._column(name, reference, as_steps).repeated(len(self.raw))
        if feeder is None:
            return Column.of(self.raw, reference, self.decimals.get(reference))
        computed = self.computed(feeder)
        array = computed.in_rows(self._values(feeder).to_arrow())
        return Column(feeder, array if as_steps or computed.steps is None else Ragged.leaves(array).to_arrow())

    def _compute(self, name: str) -> ComputedFeature:
        feature, steps = self.features.features[name], None
        if name in self.features.past:
            if self.past is None:
                raise RecmillError(f"features.{name} looks at earlier events, which only recmill fg keeps.")
            inputs = [Column(name, to_plain_array(self.past(self, name)))]
            if isinstance(feature, HistoryFeature):
                cells = feature.steps(inputs[0])
                inputs, steps = [inputs[0].holding(cells.values)], cells.lengths
        elif feature.sequence:
            inputs, steps = self._step_inputs(name)
        else:
            inputs = [self._column(name, reference) for reference in feature.inputs]
        with ComputedFeature(inputs, inputs[0], steps).by_row():
            return ComputedFeature(inputs, feature.compute(inputs), steps)

    def _step_inputs(self, name: str) -> tuple[list[Column], np.ndarray]:
        feature = self.features.features[name]
        assert feature.sequence
        fields = feature.sequence.fields or feature.inputs
        columns = {reference: self._column(name, reference, reference in fields) for reference in feature.inputs}
        steps = {reference: feature.sequence.steps(columns[reference]) for reference in fields}
        steps = {reference: cells.keep(cells.positions < feature.sequence.length) for reference, cells in steps.items()}
        for reference in fields[1:]:
            _require_aligned(f"column {reference}", steps[reference].lengths, fields[0], steps[fields[0]].lengths)
        first = steps[fields[0]]
        return [
            columns[each].holding(steps[each].values if each in steps else columns[each].array.take(first.parents))
            for each in feature.inputs
        ], first.lengths

    def _values(self, name: str) -> Ragged:
        feature, computed = self.features.features[name], self.computed(name)
        if feature.needs_fit:
            raise RecmillError(
                f"features.{name} has values to be fitted, which only recmill fg does. State them instead."
            )
        if name not in self._completed:
            with computed.by_row():
                typed = feature.parse_values(computed.column)
                self._completed[name] = feature.fill_and_normalize(typed, computed.column)
            self._absent[name] = (typed.drop_null().lengths if computed.steps is None else computed.steps) == 0
        return self._completed[name]


def row_of_missing_values(features: FeatureSet, names: list[str]) -> pa.Table:
    """One row as a partition would hold it, if these features had no value."""
    evaluation = FeatureEngine(features, pa.table({}))
    for name in names:
        steps = np.zeros(1, np.int64) if features.features[name].is_sequence else None
        column = Column(name, pa.nulls(1 if steps is None else 0, pa.string()))
        evaluation._computed[name] = ComputedFeature([column], column, steps)
    return evaluation.stored(names)


def with_constant_columns(table: pa.Table, row: pa.Table) -> pa.Table:
    """Adds columns that are the same in every row."""
    for name, column in zip(row.column_names, row.columns, strict=True):
        table = table.append_column(name, column.take(np.zeros(len(table), np.int64)))
    return table


def _require_aligned(subject: str, steps: np.ndarray, other: str, other_steps: np.ndarray) -> None:
    if (bad := steps != other_steps).any():
        problem = f"sequences differ in length from {other}"
        raise BadValues(
            subject, problem, np.flatnonzero(bad), len(bad), None, "Check sequence.delimiter and sequence.fields."
        )
