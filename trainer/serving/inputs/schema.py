"""Which raw columns a served model reads, and how its features are to be computed from the columns that rows have.

Rows may come with a context: columns of one row that stands for all. What depends on it alone is computed once.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from features.columns.side_table import SideTable, required_input_columns
from features.operators.base import FEATURE_PREFIX
from trainer.config.sequences import resolve_features, sequences_of
from trainer.serving.inputs.errors import MissingColumn
from trainer.serving.stored.export import Export


class PlannedJoin(NamedTuple):
    """The columns to take from a side table, and whether the context alone decides them."""

    side_table: SideTable
    columns: list[str]
    context_only: bool


@dataclass(frozen=True)
class FeaturizePlan:
    """How to compute features for a context and rows that have certain columns."""

    used_columns: list[str]
    brought: set[str]
    """The point-in-time features whose values the rows or the context bring."""
    joins: list[PlannedJoin]
    context_features: set[str]
    """The features that the context alone decides."""
    context_outputs: list[str]
    """The model's features that are computed for the context's one row."""
    row_outputs: list[str]
    """The model's features that are computed for every row."""
    timelines: list[str]


class InputSchema:
    """The raw columns of an export's features. Where a method takes `names` of features, None means all of them."""

    def __init__(self, export: Export, side_tables: Sequence[SideTable]) -> None:
        record, features = export.record, export.features
        self.record, self.features, self.side_tables = record, features, side_tables
        self._time_columns = [record.clock.column] if features.point_in_time and record.clock.column else []
        raw_columns = features.inputs()
        self.value_columns = {
            name: FEATURE_PREFIX + name if name in raw_columns else name for name in features.point_in_time
        }
        """The column in which a row may bring each point-in-time feature's value. A raw column may have its name."""
        # In training too, a retrieval model's items have the state of the day before, so only its user tower counts.
        groups = export.model.groups
        upstream = features.with_dependencies(
            resolve_features(groups["user"], export.model, features)
            if export.model.family.has_towers
            else features.model_features
        )
        self.event_refreshed = [
            name for name, feature in features.point_in_time.items() if feature.refresh == "event" and name in upstream
        ]
        """The features that training saw as of each row's own time. No state is that fresh, so rows must bring them."""
        aligned = [sequence.features for sequence in sequences_of(export.model, features)]
        aligned += [timeline.features for timeline in features.timelines.values()]
        self._aligned_histories = [[name for name in names if name in features.point_in_time] for names in aligned]
        self.optional = {*self.value_columns.values(), *(name for side in side_tables for name in side.columns)}
        """The columns that a row may lack without being null in them: it has them looked up, or is refused."""
        join_keys = [name for side in side_tables for name in side.key]
        self.known_columns = list(
            dict.fromkeys([*features.scoring_inputs(), *join_keys, *sorted(self.optional), *self._time_columns])
        )
        """Every column that the model reads if rows have it."""
        self.plan = lru_cache(256)(self._make_plan)

    def required_columns(self, names: tuple[str, ...] | None = None) -> list[str]:
        """The columns that rows must have, unless they bring what those columns would look up."""
        event_refreshed = self._event_refreshed_among(names)
        raw = required_input_columns(self.features.scoring_inputs(event_refreshed, names), self.side_tables)
        return [*raw, *(self.value_columns[name] for name in event_refreshed)]

    def used_columns(self, present: frozenset[str]) -> list[str]:
        """Those of the `present` columns that scoring will use. Raises `MissingColumn` if it needs others."""
        return self.plan(frozenset(), present, None).used_columns

    def _event_refreshed_among(self, names: tuple[str, ...] | None) -> list[str]:
        upstream = self.features.with_dependencies(names or self.features.model_features)
        return [name for name in self.event_refreshed if name in upstream]

    def _make_plan(
        self, context_columns: frozenset[str], row_columns: frozenset[str], names: tuple[str, ...] | None
    ) -> FeaturizePlan:
        features, present, wanted = self.features, context_columns | row_columns, names or self.features.model_features
        brought = {name for name, column in self.value_columns.items() if column in present}
        self._check_brought(brought, names)
        needed_by = features.scoring_inputs(brought, names)
        needed = required_input_columns(needed_by, self.side_tables, present)
        for name in needed:
            if name not in present:
                raise MissingColumn(name, needed_by.get(name, "a join"))
        values = sorted(self.value_columns[name] for name in brought)
        used = list(dict.fromkeys([*needed, *values, *(name for name in self._time_columns if name in present)]))

        decided_columns, joins = {name for name in used if name in context_columns}, []
        for side, columns in self._needed_joins(needed_by.keys(), present):
            joins.append(PlannedJoin(side, columns, decided_columns.issuperset(side.key)))
            if joins[-1].context_only:
                decided_columns.update(columns)

        def context_decides(name: str) -> bool:
            if name in brought:
                return self.value_columns[name] in decided_columns
            if name in features.point_in_time and row_columns.intersection(self._time_columns):
                return False
            references = (
                features.point_in_time[name].by if name in features.point_in_time else features.features[name].inputs
            )
            feeders = [(reference, features.resolve(name, reference)) for reference in references]
            return all(context_decides(feeder) if feeder else column in decided_columns for column, feeder in feeders)

        context_features = {name for name in features.features if context_columns and context_decides(name)}
        # Sequences of one group are checked against each other, so they are computed together.
        group_of = {name: feature.sequence.group for name, feature in features.stored.items() if feature.sequence}
        row_groups = {group for name, group in group_of.items() if group and name not in context_features}
        outputs = [name for name in wanted if name in features.stored]
        once = [name for name in outputs if name in context_features and group_of.get(name) not in row_groups]
        per_row = [name for name in outputs if name not in once]
        timelines = [name for name, timeline in features.timelines.items() if timeline.time_feature in wanted]
        return FeaturizePlan(used, brought, joins, context_features, once, per_row, timelines)

    def _check_brought(self, brought: set[str], names: tuple[str, ...] | None) -> None:
        """Raises unless the point-in-time features that are not `brought` can be taken from the state."""
        for aligned in self._aligned_histories:
            # Bringing only some would pair fresh steps with the stored steps of other events.
            lacking = [name for name in aligned if name not in brought]
            if lacking and brought.intersection(aligned):
                needed_by = f"the history given in {min(brought.intersection(aligned))}"
                raise MissingColumn(self.value_columns[lacking[0]], needed_by)
        if lacking := [self.value_columns[name] for name in self._event_refreshed_among(names) if name not in brought]:
            fix = (
                "It was trained with `refresh: event`, and the model's own state is older than that. Bring "
                f"{', '.join(lacking)} as of the row's time, or train with `refresh: daily`."
            )
            raise MissingColumn(lacking[0], f"features.{lacking[0].removeprefix(FEATURE_PREFIX)}", fix)

    def _needed_joins(self, read_columns: Set[str], present: Set[str]) -> list[tuple[SideTable, list[str]]]:
        """The side tables to join, in order, each with the columns to take. One's key may come from an earlier one."""
        wanted, joins = set(read_columns), list[tuple[SideTable, list[str]]]()
        for side in reversed(self.side_tables):
            if columns := [name for name in side.columns if name in wanted and name not in present]:
                wanted.update(side.key)
                joins.insert(0, (side, columns))
        return joins
