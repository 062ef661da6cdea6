"""From raw columns to a model's examples, with the side tables and the point-in-time state that travel with it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.names import with_parent_maps
from features.columns.ragged import as_array
from features.columns.side_table import SideTable, required_input_columns
from features.columns.values import replace_with_null, to_plain_array
from features.config.id_columns import normalize_and_check_ids
from features.engine.feature_engine import FeatureEngine
from features.io.reader import match_column, pick_columns
from features.operators.base import FEATURE_PREFIX
from features.runtime.errors import RecmillError, did_you_mean
from trainer.batch.feature_batch import EventSpans
from trainer.config.sequences import members, sequences_of
from trainer.serving.point_in_time import PastState
from trainer.serving.stored import Export, StateRecord
from trainer.serving.timelines import ServedTimeline

Columns = Mapping[str, pa.Array]


class MissingColumn(RecmillError):
    """`fix` is given where null would not do in the column's place."""

    def __init__(self, name: str, user: str, fix: str = "") -> None:
        super().__init__(f'there is no column "{name}", which {user} needs. {fix}'.rstrip())
        self.name, self.user, self.fix = name, user, fix

    def among(self, available: Iterable[str]) -> RecmillError:
        return RecmillError(str(self) if self.fix else f"{self} {did_you_mean(self.name, available, 'columns')}")


class BadContext(RecmillError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(f"context: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class _Plan:
    """What to do with a context and rows that have certain columns."""

    used: list[str]
    brought: set[str]
    """The point-in-time features whose values are given."""
    joins: list[tuple[SideTable, list[str], bool]]
    """Each with the columns to take of it, and whether the context alone decides them."""
    shared: set[str]
    """The features that the context alone decides."""
    stored: tuple[list[str], list[str]]
    """Those that the model sees: the context's, and the rows'."""
    timelines: list[str]


class Inputs:
    def __init__(self, export: Export, state: StateRecord | None) -> None:
        self.record, self.features = record, features = export.record, export.features
        prefix, checksums = (state.prefix, state.checksums) if state else ("", None)
        self.sides = [
            SideTable(key, export.table(f"{prefix}side-{number}.parquet", checksums))
            for number, key in enumerate(record.side_keys)
        ]
        events = {name: export.table(f"{prefix}past-{name}.parquet", checksums) for name in features.point_in_time}
        self.past = PastState(replace(record.clock, day=state.day) if state else record.clock, events, live=True)
        self.timelines = {k: ServedTimeline(features, own, self.past, events) for k, own in features.timelines.items()}
        self._time = [record.clock.column] if features.point_in_time and record.clock.column else []
        read = features.inputs()
        self.past_columns = {name: FEATURE_PREFIX + name if name in read else name for name in features.point_in_time}
        """Where a row brings each point-in-time feature's value. Its plain name may be taken by a raw column."""
        # In training too, a retrieval model's items have the state of the day before.
        of_rows = (
            members(export.model.groups["user"], export.model, features)
            if record.retrieval
            else features.model_features
        )
        upstream = features.with_dependencies(of_rows)
        self.per_event = [
            name for name, past in features.point_in_time.items() if past.refresh == "event" and name in upstream
        ]
        """The features that training saw as of each row's own time. No state is that fresh, so rows must bring them."""
        aligned = [own.features for own in sequences_of(export.model, features)]
        aligned += [own.features for own in features.timelines.values()]
        self._aligned = [[name for name in names if name in features.point_in_time] for names in aligned]
        self.optional = {*self.past_columns.values(), *(name for side in self.sides for name in side.columns)}
        """The columns that a row may lack without being null in them: it has them looked up, or is refused."""
        keys = (name for side in self.sides for name in side.key)
        self.wanted = list(dict.fromkeys([*features.scoring_inputs(), *keys, *sorted(self.optional), *self._time]))
        self._plan = lru_cache(256)(self._make_plan)

    def needs(self, names: tuple[str, ...] | None = None) -> list[str]:
        """The columns that rows must have for all features or the named ones, unless they bring what those look up."""
        per_event = self._per_event_among(names)
        raw = required_input_columns(self.features.scoring_inputs(per_event, names), self.sides)
        return [*raw, *(self.past_columns[name] for name in per_event)]

    def _per_event_among(self, names: tuple[str, ...] | None) -> list[str]:
        upstream = self.features.with_dependencies(names or self.features.model_features)
        return [name for name in self.per_event if name in upstream]

    def columns_of(self, raw: pa.Table) -> Columns:
        """Those of a table that scoring will use."""
        available = with_parent_maps(raw.schema).names
        present = frozenset(name for name in self.wanted if match_column(name, available))
        try:
            used = self.require(present)
        except MissingColumn as missing:
            raise missing.among(available) from None
        picked = pick_columns(raw, dict.fromkeys(used, ""))
        return {name: picked[name] for name in used}

    def require(self, present: frozenset[str]) -> list[str]:
        """Those of these columns that scoring will use, provided that it needs no others."""
        return self._plan(frozenset(), present, None).used

    def stored(
        self,
        columns: Columns,
        rows: int,
        context: Columns,
        names: tuple[str, ...] | None = None,
        decimal: str | None = None,
    ) -> dict[str, pa.Array]:
        """All features or the named ones, as partitions hold them.

        `context` has columns of one row, which stands for all. So has a feature of those alone.
        """
        plan, nulls = self._plan(frozenset(context), frozenset(columns), names), self.record.null_values
        decimals = self.record.decimals | dict.fromkeys(plan.used, decimal)
        once, each = dict[str, pa.Array](), dict[str, pa.Array]()
        for name in plan.used:
            column = to_plain_array((context if name in context else columns)[name])
            column = replace_with_null(column, nulls[name]) if name in nulls else column
            try:
                (once if name in context else each)[name] = normalize_and_check_ids(
                    name, column, self.record.id_columns
                )
            except RecmillError as error:
                raise BadContext(error) if name in context else error from None

        def for_each_row(name: str) -> Column:
            return (
                Column(name, to_plain_array(each[name]))
                if name in each
                else Column(name, to_plain_array(once[name])).repeated(rows)
            )

        for side, taken, shared in plan.joins:
            keys = [Column(name, to_plain_array(once[name])) if shared else for_each_row(name) for name in side.key]
            (once if shared else each).update(side.look_up(keys, taken))
        if plan.stored[1] and self.features.point_in_time.keys() - plan.shared:
            each |= {name: for_each_row(name).array for name in self._time if name in once}

        def look_back(evaluation: FeatureEngine, name: str) -> pa.Array:
            return evaluation.raw[self.past_columns[name]] if name in plan.brought else self.past(evaluation, name)

        first = FeatureEngine(self.features, _table(once, 1), look_back, decimals) if context else None
        rest = FeatureEngine(self.features, _table(each, rows), look_back, decimals, context=first, shared=plan.shared)
        try:
            stored = first.columns(plan.stored[0]) if first else {}
        except (RecmillError, pa.ArrowException) as error:
            raise BadContext(error) from None
        for name in plan.timelines:
            stored[name] = self._spans(self.timelines[name], plan, rest, once)
        return stored | rest.columns(plan.stored[1])

    def _spans(self, served: ServedTimeline, plan: _Plan, rest: FeatureEngine, once: Columns) -> EventSpans:
        def for_each_row(names: list[str]) -> Columns:
            columns = rest.raw.column_names
            return {
                n: as_array(rest.raw[n]) if n in columns else Column(n, once[n]).repeated(rows).array for n in names
            }

        names, rows = served.timeline.features, len(rest.raw)
        timed = _table(for_each_row([name for name in self._time if name in plan.used]), rows)
        if names[0] not in plan.brought:
            return served.of_keys(rest.keys(names[0]), timed)
        columns = [self.past_columns[name] for name in names]
        if not all(column in once for column in columns):
            brought = dict(zip(names, for_each_row(columns).values(), strict=True))
            return served.at_their_times(served.brought(brought, rest.decimals), timed)
        try:
            spans = served.brought({name: once[self.past_columns[name]] for name in names}, rest.decimals)
        except (RecmillError, pa.ArrowException) as error:
            raise BadContext(error) from None
        return served.at_their_times(spans[np.zeros(rows, np.int64)], timed)

    def _make_plan(self, context: frozenset[str], own: frozenset[str], chosen: tuple[str, ...] | None) -> _Plan:
        features, present = self.features, context | own
        brought = {name for name, column in self.past_columns.items() if column in present}
        # Or fresh steps would be paired with the stored ones of other events.
        for names in (names for names in self._aligned if brought.intersection(names)):
            for name in (name for name in names if name not in brought):
                raise MissingColumn(self.past_columns[name], f"the history given in {min(brought.intersection(names))}")
        if lacking := [self.past_columns[name] for name in self._per_event_among(chosen) if name not in brought]:
            fix = (
                "It was trained with `refresh: event`, and the model's own state is older than that. Bring "
                f"{', '.join(lacking)} as of the row's time, or train with `refresh: daily`."
            )
            raise MissingColumn(lacking[0], f"features.{lacking[0].removeprefix(FEATURE_PREFIX)}", fix)
        users, stored = (
            features.scoring_inputs(brought, chosen),
            [n for n in chosen or features.model_features if n in features.stored],
        )
        timelines = [
            name for name, own in features.timelines.items() if own.time_feature in (chosen or features.model_features)
        ]
        needed = required_input_columns(users, self.sides, present)
        for name in needed:
            if name not in present:
                raise MissingColumn(name, users.get(name, "a join"))
        values = sorted(self.past_columns[name] for name in brought)
        used = list(dict.fromkeys([*needed, *values, *(name for name in self._time if name in present)]))

        wanted, once = {*users}, {name for name in used if name in context}
        joins: list[tuple[SideTable, list[str]]] = []
        for side in reversed(self.sides):
            if names := [name for name in side.columns if name in wanted and name not in present]:
                wanted.update(side.key)
                joins.insert(0, (side, names))
        placed = []
        for side, names in joins:
            placed.append((side, names, shared := once.issuperset(side.key)))
            once.update(names if shared else ())

        def decided(name: str) -> bool:
            if name in brought:
                return self.past_columns[name] in once
            if name in features.point_in_time and own.intersection(self._time):
                return False
            references = (
                features.point_in_time[name].by if name in features.point_in_time else features.features[name].inputs
            )
            feeders = [(each, features.resolve(name, each)) for each in references]
            return all(decided(feeder) if feeder else each in once for each, feeder in feeders)

        shared_features = {name for name in features.features if context and decided(name)}
        # Sequences of one group are checked against each other, so they are computed together.
        groups = {name: each.sequence.group for name, each in features.stored.items() if each.sequence}
        split = {group for name, group in groups.items() if group and name not in shared_features}
        first = [name for name in stored if name in shared_features and groups.get(name) not in split]
        return _Plan(used, brought, placed, shared_features, (first, [n for n in stored if n not in first]), timelines)


def _table(columns: Columns, rows: int) -> pa.Table:
    return pa.Table.from_arrays([*columns.values()] or [pa.nulls(rows)], [*columns] or ["__rows"])
