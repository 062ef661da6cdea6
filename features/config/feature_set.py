"""A pipeline's features as a whole: which feeds which, and which tables they use."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from features.config.feature_parsing import parse_feature, parse_features
from features.config.spec_diff import OUTCOME_PREFIX
from features.operators.base import FEATURE_PREFIX, Feature
from features.operators.encoding import FittedValues
from features.operators.point_in_time.base import PointInTimeFeature
from features.operators.point_in_time.history import HistoryFeature
from features.operators.point_in_time.timeline import Timeline, TimelineFeature
from features.runtime.errors import did_you_mean
from features.runtime.sections import Section, fingerprint
from features.zch.policy import ZchSpec


class FeatureSet(Section):
    features: dict[str, Annotated[SerializeAsAny[Feature], BeforeValidator(parse_feature)]] = Field(min_length=1)
    labels: dict[str, str] = Field({})
    """Point-in-time features may look at the labels of earlier events."""
    unused: list[str] = Field([])
    """Features that the store has, but that only feed others, or own their table, for this model."""

    @field_validator("features", mode="wrap")
    @classmethod
    def _parsed(cls, given: Any, check: ValidatorFunctionWrapHandler) -> dict[str, Feature]:
        return parse_features(given, check)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        self.check_names({})
        try:
            TopologicalSorter({name: self.feeders(name) for name in self.features}).prepare()
        except CycleError as error:
            raise ValueError(f"features feed each other in a circle: {' -> '.join(error.args[1])}.") from None
        for name, feature in self.features.items():
            self._check_sharing(name, feature)
            for needed in sorted({self.owner(name), *self.feeders(name)}):
                if (since := self.features[needed].since) and since > (feature.since or date.min):
                    if isinstance(feature, TimelineFeature):
                        raise ValueError(
                            f"features.{feature.timeline}: a timeline cannot read {needed}, which has `since`."
                        )
                    raise ValueError(f"features.{name} depends on {needed}, so it needs `since: {since}` or later too.")
            if isinstance(feature, PointInTimeFeature) and (
                others := self.upstream([name]) & self.past.keys() - {name}
            ):
                raise ValueError(f"features.{name}: a point-in-time feature cannot read another ({min(others)}).")
            source = self.features.get(self.input_feeder(name) or "") if feature.input else None
            if isinstance(feature, HistoryFeature) and source and (source.is_sequence or source.is_weighted):
                raise ValueError(f"features.{name}: a history cannot be made of a sequence or of weighted ids.")
            self._check_timeline(name, feature)
            self._check_outcomes(name, feature)
        return self

    def _check_outcomes(self, name: str, feature: Feature) -> None:
        if not isinstance(feature, PointInTimeFeature):
            return
        if feature.of and feature.of not in self.late_labels:
            hint = (
                did_you_mean(feature.of, self.late_labels, "outcomes")
                if self.late_labels
                else "Add it under `outcomes`."
            )
            raise ValueError(f'features.{name}.of: there is no outcome "{feature.of}". {hint}')
        named = {*feature.inputs, *feature.by, *(feature.filter.columns if feature.filter else ())}
        plain = feature.type in ("sum", "rate") and not feature.where and not {*feature.by} & {*self.late_labels}
        for outcome in sorted(named.intersection(self.late_labels) - {feature.of}):
            if feature.of or not plain:
                raise ValueError(
                    f"features.{name}: an event's {outcome} is not known when it happens. Look at that table's events "
                    f"with `of: {outcome}`, or make it the `input` of a sum or a rate without `where`."
                )

    @cached_property
    def late_labels(self) -> list[str]:
        """Those that are outcomes."""
        return [name for name, text in self.labels.items() if text.startswith(OUTCOME_PREFIX)]

    def outcome_of(self, name: str) -> str | None:
        """The one that a point-in-time feature looks at."""
        feature = self.past[name]
        return feature.of or next((each for each in feature.inputs if each in self.late_labels), None)

    def outcome_inputs(self, name: str) -> list[str]:
        """The columns of that outcome's table that it reads."""
        feature, outcome = self.past[name], self.outcome_of(name)
        named = [
            (each, self.feeder(name, each))
            for each in (*feature.by, *(feature.filter.columns if feature.filter else ()))
        ]
        named += [(each, self.input_feeder(name)) for each in feature.inputs]
        return [
            own
            for each, feeder in named
            if each != outcome
            for own in (self.scoring_inputs(names=[feeder]) if feeder else [each])
        ]

    def _check_timeline(self, name: str, feature: Feature) -> None:
        for other in (other for other in self.feeders(name) if isinstance(self.features[other], TimelineFeature)):
            raise ValueError(f"features.{name} cannot read {other}, as rows do not hold a timeline's events.")
        table = self.table_of(name)
        if isinstance(feature, TimelineFeature) and feature.zch and table not in map(self.table_of, self.stored):
            raise ValueError(f"features.{name}: only a stored feature's ids get ZCH rows, and {table} is a stub.")

    def _check_sharing(self, name: str, feature: Feature) -> None:
        if feature.embedding_name and not re.fullmatch(r"\w+", feature.embedding_name):
            raise ValueError(f"features.{name}.embedding_name must be letters, digits and underscores.")
        ours, theirs = (
            each.shared_options() | {"default": None, "vocab_file": None}
            for each in (feature, self.features[self.owner(name)])
        )
        if ours != theirs:
            raise ValueError(
                f"features.{name} shares a table with {self.owner(name)}, so it must make ids in the same way."
            )

    def check_names(self, others: Mapping[str, list[str]]) -> None:
        """Features, and the `others` stored beside them, each need a column of their own. Spark ignores case."""
        taken = {"dt": "the day of a partition"}
        for section, names in {"features": list(self.features), **others}.items():
            for name in names:
                if "__" in name or (section != "source.keep" and not re.fullmatch(r"\w+", name)):
                    raise ValueError(f'{section}: "{name}" must be letters, digits and single underscores.')
                if name.lower() in taken:
                    raise ValueError(
                        f'{section}: "{name}" is already the name of {taken[name.lower()]}. '
                        "Rename one: a feature's `input` can name its column."
                    )
                taken[name.lower()] = f"one of {section}"

    def references(self, name: str) -> list[tuple[str, str | None]]:
        """What a feature names, but for labels, each with the feature that it means, or None for a column."""
        feature = self.features[name]
        if not isinstance(feature, PointInTimeFeature):
            return [(each, self.feeder(name, each)) for each in feature.inputs]
        filtered = [each for each in (feature.filter.columns if feature.filter else ()) if each not in self.labels]
        inputs = [(each, self.input_feeder(name)) for each in feature.inputs if each not in self.labels]
        own = [(each, self.feeder(name, each)) for each in filtered] + inputs
        own = [each for each in own if each[1] or not feature.of]  # the outcome's columns are not the source's
        return [(each, self.feeder(name, each)) for each in feature.by] + own

    def labels_read(self) -> list[str]:
        """The labels that point-in-time features look at."""
        named = {each for f in self.past.values() for each in (*f.inputs, *(f.filter.columns if f.filter else ()))}
        return [label for label in self.labels if label in named or label in map(self.outcome_of, self.past)]

    def feeder(self, name: str, reference: str) -> str | None:
        """The feature that a reference of feature `name` means, or None if it means a column.

        Where a feature reads the column of its own name, the name means that column.
        """
        bare = reference.removeprefix(FEATURE_PREFIX)
        if bare != reference and bare not in self.features:
            hint = did_you_mean(bare, self.features, "features")
            raise ValueError(f'features.{name}: there is no feature "{bare}". {hint}')
        if bare != reference or (bare != name and bare in self.features and bare not in self.features[bare].inputs):
            return bare
        return None

    def input_feeder(self, name: str) -> str | None:
        """The same for a point-in-time feature's input. That of a history means a feature wherever there is one."""
        reference = self.features[name].input[0]
        of_history = isinstance(self.features[name], HistoryFeature) and reference in self.features.keys() - {name}
        return reference if of_history else self.feeder(name, reference)

    def feeders(self, name: str) -> set[str]:
        return {feeder for _, feeder in self.references(name) if feeder}

    def upstream(self, names: Iterable[str]) -> set[str]:
        """These features, and all that feed them."""
        found = set(names)
        while more := {feeder for name in found for feeder in self.feeders(name)} - found:
            found |= more
        return found

    def inputs(self) -> dict[str, str]:
        """Each raw column that the features read, with one of them that reads it."""
        return {
            reference: f"features.{name}"
            for name in self.features
            for reference, feeder in self.references(name)
            if not feeder
        }

    def scoring_inputs(self, brought: Iterable[str] = (), names: Iterable[str] | None = None) -> dict[str, str]:
        """The same, for scoring: a point-in-time feature needs only its key, and nothing if its value is brought."""
        found, left, seen = dict[str, str](), list(names or self.read), set[str]()
        while left:
            name = left.pop(0)
            seen.add(name)
            references = self.features[name].inputs if name not in self.past else self.past[name].by
            for reference in () if name in brought else references:
                if feeder := self.feeder(name, reference):
                    left += {feeder} - seen
                else:
                    found.setdefault(reference, f"features.{name}")
        return found

    @cached_property
    def past(self) -> dict[str, PointInTimeFeature]:
        return {name: feature for name, feature in self.features.items() if isinstance(feature, PointInTimeFeature)}

    @cached_property
    def stored(self) -> dict[str, Feature]:
        """The features that partitions hold and models see."""
        seen = {name: own for name, own in self.features.items() if not (own.stub_type or name in self.unused)}
        return {name: own for name, own in seen.items() if not isinstance(own, TimelineFeature)}

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        found: dict[str, Timeline] = {}
        for name, feature in self.features.items():
            if isinstance(feature, TimelineFeature):
                own = found.setdefault(feature.timeline, Timeline(feature.timeline, []))
                own.fields.extend([name] * len(feature.input))
        return found

    @cached_property
    def read(self) -> dict[str, Feature]:
        """Those that are stored, and those of the timelines that a model reads."""
        return {name: feature for name, feature in self.features.items() if name in self.stored or feature.stepped}

    def table_of(self, name: str) -> str:
        return self.features[name].embedding_name or name

    def owner(self, name: str) -> str:
        """The first feature of a feature's table, whose fitted values they all use."""
        table = self.table_of(name)
        if table in self.features and self.table_of(table) == table:
            return table
        sharers = (other for other in self.features if self.table_of(other) == table)
        return min(sharers, key=lambda other: self.features[other].since or date.min)

    @cached_property
    def tables(self) -> dict[str, list[str]]:
        """Each embedding table, with the features that are `read` and use it."""
        tables: dict[str, list[str]] = {}
        for name, feature in self.read.items():
            if feature.table_rows:
                tables.setdefault(self.table_of(name), []).append(name)
        return tables

    @cached_property
    def fields(self) -> list[str]:
        """The stored features that have a table, those of one table together."""
        return [name for names in self.tables.values() for name in names if name in self.stored]

    def heights(self) -> dict[str, int]:
        return {table: self.features[names[0]].table_rows or 0 for table, names in self.tables.items()}

    def zch_tables(self) -> dict[str, ZchSpec]:
        return {table: spec for table, names in self.tables.items() if (spec := self.features[names[0]].zch)}

    def counted(self, table: str) -> list[str]:
        """The features whose ids count towards a table's map. A history repeats ids that were counted already."""
        names = self.tables[table]
        return [name for name in names if name not in self.past] or names

    def definitions(self) -> dict[str, dict[str, Any]]:
        return {name: feature.data_spec() for name, feature in self.features.items()}

    def portable(self) -> dict[str, Any]:
        """Everything needed to make the set again, with the content of files and the fitted values."""
        features = {name: feature.definition() for name, feature in self.features.items()}
        return {"features": features, "labels": self.labels} | ({"unused": self.unused} if self.unused else {})

    def unfitted(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.needs_fit and self.owner(name) == name]

    def fitted_from(self, owner: str) -> list[str]:
        """The features whose values a fit looks at: all of the table's, but those that repeat another or came later."""
        since = self.features[owner].since
        sharers = {name for name, own in self.features.items() if self.owner(name) == owner and own.since == since}
        return [name for name in self.features if name in sharers and self.upstream([name]) & sharers == {name}]

    def with_fitted(self, values: Mapping[str, FittedValues]) -> Self:
        """`values` has those of owners."""
        features = {
            name: type(feature).model_validate(feature.definition() | {"fitted": values[self.owner(name)]})
            if feature.needs_fit and self.owner(name) in values
            else feature
            for name, feature in self.features.items()
        }
        return self.with_fields(features=features)

    def absent_on(self, day: date) -> list[str]:
        return [name for name, feature in self.features.items() if (feature.since or day) > day]

    def without(self, names: Collection[str]) -> Self:
        kept = {name: feature for name, feature in self.features.items() if name not in names}
        return self.with_fields(features=kept) if names else self

    def with_fields(self, **changed: Any) -> Self:
        return self.model_validate({field: getattr(self, field) for field in type(self).model_fields} | changed)

    def fit_fingerprints(self) -> dict[str, str]:
        """For each feature whose values depend on fitted ones, a digest of those."""
        digests = {name: fingerprint(f.fitted.model_dump()) for name, f in self.features.items() if f.fitted}
        found = {
            name: sorted(digests[each] for each in self.upstream([name]) & digests.keys()) for name in self.features
        }
        return {name: fingerprint(own) for name, own in found.items() if own}
