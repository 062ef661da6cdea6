"""`DataPipeline`: the data sections of the pipeline file, checked as a whole. docs/pipeline.md describes each key."""

import re
from datetime import date
from pathlib import Path
from typing import Any, Self

from pydantic import ByteSize, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from features.config.catalogue import CatalogueSpec
from features.config.feature_checks import check_column_names
from features.config.feature_set import FeatureSet
from features.config.features_from import (
    check_downstream_file,
    read_upstream_file,
    required_features,
    selected_features,
)
from features.config.id_columns import IdColumn, find_id_columns
from features.config.outcomes import OutcomeSpec
from features.config.pipeline_file import DATA_SECTIONS, PipelineFile
from features.config.source import SourceSpec
from features.config.spec_diff import OUTCOME_PREFIX
from features.operators.base import Feature
from features.operators.registry import feature_class
from features.runtime.errors import RecmillError
from features.runtime.sections import Day, Names, PathOrUri, Section
from features.sql.expression import Expression

MULTI_TASK_TYPES = ("shared_bottom", "mmoe", "ple", "dbmtl", "dc2vr", "pepnet", "dlrm_hstu")
"""The models that by default learn every label."""


class ReadySpec(Section):
    """The `ready:` section: how to tell that a day's raw data is complete. `ready: NAME` is short for the marker."""

    marker: str | None = Field(None, pattern=r"^[^/]+$")
    """The name of a file, such as _SUCCESS, that is written to a folder last."""
    gaps: Names = Field([])
    """Hours, or days, for which a table has nothing and never will."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, section: Any) -> Any:
        return {"marker": section} if isinstance(section, str) else section

    @field_validator("gaps")
    @classmethod
    def _check_gaps(cls, gaps: list[str]) -> list[str]:
        for gap in gaps:
            if not re.fullmatch(r"\d{4}-\d\d-\d\d(T([01]\d|2[0-3]))?", gap):
                raise ValueError(f'"{gap}" is not an hour or a day. Write 2025-03-01T04, or 2025-03-01.')
        return gaps


class FitSpec(Section):
    """The `fit:` section: the days on which vocabularies, quantiles and normalizers are fitted."""

    start: Day | None = None
    end: Day | None = None


class JobSpec(Section):
    """The `job:` section: how many days the Spark job builds in one pass, and the memory for ZCH maps."""

    chunk_days: int | None = Field(None, gt=0)
    map_memory: ByteSize = ByteSize(2 * 2**30)


class RetentionSpec(Section):
    """The `retention:` section: how many of the newest days, days' maps, checkpoints and model versions to keep."""

    days: int | None = Field(None, gt=0)
    map_days: int | None = Field(None, gt=0)
    checkpoints: int | None = Field(None, gt=0)
    versions: int | None = Field(None, gt=0)


class DataPipeline(FeatureSet):
    """The data sections of the pipeline file: the source, the labels and features, and their store."""

    name: str
    store: PathOrUri = Field("store", validate_default=True)
    source: SourceSpec
    ready: ReadySpec = ReadySpec()
    unique: Names = Field([])
    outcomes: dict[str, OutcomeSpec] = Field({})
    labels: dict[str, str] = Field({}, validate_default=True)
    """Each label's expression. An outcome is a label too, with `OutcomeSpec.label_definition` for its expression."""
    catalogue: CatalogueSpec | None = None
    fit: FitSpec = FitSpec()
    job: JobSpec = JobSpec()
    retention: RetentionSpec = RetentionSpec()
    holdout: str = "1d"
    """A copy of `train.holdout`, since by default fitting leaves those days out."""
    null_labels: bool = False
    """Whether the model has tasks, for which a null label only means that the row does not count."""
    built_by: str | None = None
    """With `features_from`, the name of the pipeline that builds the days."""
    file: Path | None = None
    """The pipeline file. With `features_from`, it is the upstream pipeline's file."""

    @classmethod
    def from_file(cls, file: PipelineFile) -> Self:
        """Validates the file's data sections, or with `features_from`, those of the file that it names."""
        if file.content.get("features_from") is not None:
            return cls._from_upstream(file)
        pipeline = cls.parse(file.sections(DATA_SECTIONS) | _trainer_settings(file) | {"file": file.path}, file.path)
        if pipeline.catalogue:
            try:  # not in a validator, since `as_of` makes pipelines that lack the features which begin later
                pipeline.catalogue.check(pipeline, pipeline.source.time)
            except ValueError as error:
                raise RecmillError(f"{file.path.name}: {error}") from None
        return pipeline

    @classmethod
    def _from_upstream(cls, file: PipelineFile) -> Self:
        upstream_file = read_upstream_file(file)
        upstream = cls.from_file(upstream_file)
        check_downstream_file(file, upstream.name)
        fields = upstream._field_values() | {
            "name": file.content["name"],
            "retention": file.content.get("retention") or {},
            "built_by": upstream.name,
        }
        if file.content.get("features") is not None:
            declared_names = list(map(str, upstream_file.content["features"]))
            selected = selected_features(file, upstream, upstream.name, declared_names)
            samples = {upstream.source.samples} if upstream.source.samples else set()
            required = required_features(upstream, selected | samples)
            fields["features"] = {name: feature for name, feature in upstream.features.items() if name in required}
            fields["unused"] = sorted((required - selected) & upstream.stored.keys())
            fields["catalogue"] = upstream.catalogue and upstream.catalogue.restricted_to(selected)
        return cls.parse(fields, file.path)

    @model_validator(mode="before")
    @classmethod
    def _apply_source_defaults(cls, sections: Any) -> Any:
        if not _has_mappings(sections, "source", "features"):
            return sections
        features = dict(sections["features"])
        for name, entry in features.items():
            if isinstance(entry, dict):
                features[name] = feature_class(entry).with_source_defaults(name, entry, sections["source"])
        return sections | {"features": features}

    @model_validator(mode="before")
    @classmethod
    def _add_outcomes_to_labels(cls, sections: Any, info: ValidationInfo) -> Any:
        if not _has_mappings(sections, "outcomes"):
            return sections
        labels = sections.get("labels") or {}
        if not isinstance(labels, dict):
            return sections
        for name, outcome in sections["outcomes"].items():
            try:
                label = OutcomeSpec.model_validate(outcome, context=info.context).label_definition
            except ValidationError:  # the validation of `outcomes` reports it, with its place in the file
                label = OUTCOME_PREFIX
            if labels.get(name, label) != label:
                raise ValueError(f'outcomes: "{name}" is the name of a label already. An outcome is a label itself.')
            labels = labels | {name: label}
        return sections | {"labels": labels}

    @field_validator("labels")
    @classmethod
    def _require_a_label(cls, labels: dict[str, str]) -> dict[str, str]:
        if not labels:
            raise PydanticKnownError("missing")
        return labels

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError("use letters, digits, _, . and -: it names a folder and an MLflow model.")
        return name

    @model_validator(mode="after")
    def _check_sections_together(self) -> Self:
        check_column_names({"features": self.features, "labels": self.labels, "source.keep": self.source.keep})
        expressions = self._all_expressions()
        if self.outcomes and not self.source.time:
            raise ValueError("outcomes need source.time, from which each row's window runs.")
        for expression in expressions:
            if outcomes := self.outcomes.keys() & expression.columns:
                raise ValueError(
                    f"{expression.origin} cannot read the outcome {min(outcomes)}, which comes later. That is a label "
                    "itself: name it in model.label or model.tasks."
                )
        if self.source.samples and not _can_select_samples(self.features.get(self.source.samples)):
            raise ValueError(
                f'source.samples: "{self.source.samples}" must be a stub that gives a number or a condition, without '
                '`since`, such as {type: expr, expr: "kind = 1", stub_type: true}.'
            )
        if not self.stored:
            raise ValueError("features: every feature is a stub.")
        if all(feature.since for feature in self.stored.values()):
            raise ValueError("features: every feature has `since`. To begin with a later day, give --start.")
        return self

    @property
    def since_days(self) -> list[date]:
        """The days on which a feature or a join begins."""
        days = [*(feature.since for feature in self.features.values()), *(join.since for join in self.source.joins)]
        return sorted(set(filter(None, days)))

    def as_of(self, day: date) -> Self:
        """Returns the pipeline without the features and joins whose `since` is after the day."""
        joins = [join for join in self.source.joins if not join.since or join.since <= day]
        pipeline = self.without(self.absent_on(day))
        if len(joins) == len(self.source.joins):
            return pipeline
        return pipeline.with_fields(source=self.source.model_copy(update={"joins": joins}))

    def expressions(self) -> tuple[Expression | None, dict[str, Expression]]:
        """Returns `source.where`, and the expression of each label that is not an outcome."""
        where = Expression(self.source.where, "source.where") if self.source.where else None
        return where, {name: Expression(self.labels[name], f"labels.{name}") for name in self.immediate_labels}

    @property
    def immediate_labels(self) -> list[str]:
        """The labels that are computed from a row's own columns, as opposed to outcomes."""
        return [name for name in self.labels if name not in self.outcomes]

    def _all_expressions(self) -> list[Expression]:
        where, labels = self.expressions()
        return [where, *labels.values()] if where else list(labels.values())

    def typed_columns(self) -> set[str]:
        """Returns the raw columns that are read as times or numbers, in which `NA` and the like mean null."""
        _, labels = self.expressions()
        columns = {self.source.time} if self.source.time else set()
        for label in labels.values():
            columns.update(label.numeric_columns("number"))
        for feature in self.features.values():
            if feature.is_plain_number:
                columns.update(feature.input)
        return columns

    def column_users(self) -> dict[str, str]:
        """Returns each raw column that the pipeline reads, with one key that uses it, such as `source.time`."""
        source = self.source
        users = {source.time: "source.time"} if source.time else {}
        for index, join in enumerate(source.joins):
            users |= dict.fromkeys(join.key, f"source.joins.{index}.key")
        for name, outcome in self.outcomes.items():
            users |= dict.fromkeys(outcome.key, f"outcomes.{name}.key")
        users |= dict.fromkeys(self.unique, "unique")
        if source.sample and source.sample.by:
            users[source.sample.by] = "source.sample.by"
        for expression in self._all_expressions():
            users |= dict.fromkeys(expression.columns, expression.origin)
        return users | dict.fromkeys(source.keep, "source.keep") | self.inputs()

    def id_columns(self) -> dict[str, IdColumn]:
        """Returns the raw columns that hold ids, except `source.exact_ids`."""
        source = self.source
        keys = [name for table in (*source.joins, *self.outcomes.values()) for name in table.key]
        if source.sample and source.sample.by:
            keys.append(source.sample.by)
        return find_id_columns(self, [*keys, *self.unique], source.normalize_ids, source.exact_ids)

    def data_spec(self) -> dict[str, Any]:
        """Returns, as JSON values, every setting that decides a partition's values. Manifests store it."""
        source = self.source.data_spec() | {"joins": [join.data_spec() for join in self.source.joins]}
        if self.unique:
            source["unique"] = self.unique
        if self.source.sample and self.source.sample.by:
            source["sample"] = self.source.sample.definition("negatives")
        return {"source": source, "labels": self.labels, "features": self.feature_specs()}


def _trainer_settings(file: PipelineFile) -> dict[str, Any]:
    """Returns `holdout` and `null_labels`. They come from sections that only the trainer validates."""
    settings: dict[str, Any] = {}
    train = file.content.get("train")
    if isinstance(train, dict) and train.get("split"):
        settings["holdout"] = "0d"
    elif isinstance(train, dict) and "holdout" in train:
        settings["holdout"] = str(train["holdout"])
    model = file.content.get("model")
    if isinstance(model, dict) and (model.get("tasks") or model.get("type") in MULTI_TASK_TYPES):
        settings["null_labels"] = True
    return settings


def _has_mappings(sections: Any, *keys: str) -> bool:
    return isinstance(sections, dict) and all(isinstance(sections.get(key), dict) for key in keys)


def _can_select_samples(feature: Feature | None) -> bool:
    if feature is None or feature.discrete or feature.is_sequence or feature.since:
        return False
    return feature.stub_type and feature.width == 1
