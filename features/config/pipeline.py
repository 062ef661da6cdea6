"""The data sections of the pipeline file, checked as a whole."""

import re
from datetime import date
from pathlib import Path
from typing import Any, Self

from pydantic import ByteSize, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from features.config.arrival import ReadySpec
from features.config.catalogue import CatalogueSpec
from features.config.feature_set import FeatureSet
from features.config.features_from import borrowed, lender_of
from features.config.id_columns import IdColumn, find_id_columns
from features.config.outcomes import OutcomeSpec
from features.config.pipeline_file import DATA_SECTIONS, PipelineFile
from features.config.source import SourceSpec
from features.config.spec_diff import OUTCOME_PREFIX
from features.runtime.errors import RecmillError
from features.runtime.sections import Day, Names, PathOrUri, Section
from features.sql.expression import Expression

MULTI_TASK_TYPES = ("shared_bottom", "mmoe", "ple", "dbmtl", "dc2vr", "pepnet", "dlrm_hstu")
"""The models that by default learn every label."""


class FitSpec(Section):
    start: Day | None = None
    end: Day | None = None


class JobSpec(Section):
    chunk_days: int | None = Field(None, gt=0)
    map_memory: ByteSize = ByteSize(2 * 2**30)


class RetentionSpec(Section):
    """How many of the newest to keep."""

    days: int | None = Field(None, gt=0)
    map_days: int | None = Field(None, gt=0)
    checkpoints: int | None = Field(None, gt=0)
    versions: int | None = Field(None, gt=0)


class DataPipeline(FeatureSet):
    name: str
    store: PathOrUri = Field("store", validate_default=True)
    source: SourceSpec
    ready: ReadySpec = ReadySpec()
    unique: Names = Field([])
    outcomes: dict[str, OutcomeSpec] = Field({})
    labels: dict[str, str] = Field({}, validate_default=True)
    """With each outcome, under a text that stands for its definition."""
    catalogue: CatalogueSpec | None = None
    fit: FitSpec = FitSpec()
    job: JobSpec = JobSpec()
    retention: RetentionSpec = RetentionSpec()
    holdout: str = "1d"
    """The trainer's, which fitting leaves out by default."""
    null_labels: bool = False
    """Whether the model has tasks, for which a null label only means that the row does not count."""
    lender: str | None = None
    """With `features_from`, the name of the pipeline that builds the days."""
    file: Path | None = None
    """The pipeline file. With `features_from`, that of the pipeline that builds the days."""

    @classmethod
    def of(cls, file: PipelineFile) -> Self:
        if file.content.get("features_from") is not None:
            lender = cls.of(its_file := lender_of(file))
            own = {field: getattr(lender, field) for field in cls.model_fields}
            return cls.parse(own | borrowed(file, lender, set(map(str, its_file.content["features"]))), file.path)
        train = file.content.get("train")
        holdout = {"holdout": str(train["holdout"])} if isinstance(train, dict) and "holdout" in train else {}
        holdout = {"holdout": "0d"} if isinstance(train, dict) and train.get("split") else holdout
        model = file.content.get("model")
        masks = isinstance(model, dict) and bool(model.get("tasks") or model.get("type") in MULTI_TASK_TYPES)
        pipeline = cls.parse(
            file.sections(DATA_SECTIONS) | holdout | {"null_labels": masks, "file": file.path}, file.path
        )
        try:  # not in a validator, as on some days the pipeline is without the features that begin later
            if pipeline.catalogue:
                pipeline.catalogue.check(pipeline, pipeline.source.time)
        except ValueError as error:
            raise RecmillError(f"{file.path.name}: {error}") from None
        return pipeline

    @model_validator(mode="before")
    @classmethod
    def _times_follow_the_source(cls, given: Any) -> Any:
        if not (
            isinstance(given, dict)
            and isinstance(given.get("source"), dict)
            and isinstance(given.get("features"), dict)
        ):
            return given
        source, features = given["source"], dict(given["features"])
        for name, spec in features.items():
            if isinstance(spec, dict) and spec.get("type") == "calendar":
                spec = {"input": source.get("time") or name} | spec
                followed = ("timezone", "time_format") if spec["input"] == source.get("time") else ("timezone",)
                features[name] = {key: source[key] for key in followed if key in source} | spec
            if isinstance(spec, dict) and spec.get("type") == "timeline":
                own = {key: value for key, value in spec.items() if key not in ("timezone", "time_format")}
                features[name] = own | {key: source[key] for key in ("timezone", "time_format") if key in source}
        return given | {"features": features}

    @model_validator(mode="before")
    @classmethod
    def _outcomes_are_labels(cls, given: Any, info: ValidationInfo) -> Any:
        if not (isinstance(given, dict) and isinstance(given.get("outcomes"), dict)):
            return given
        labels = given.get("labels") or {}
        for name, own in given["outcomes"].items() if isinstance(labels, dict) else ():
            try:
                text = OutcomeSpec.model_validate(own, context=info.context).as_label
            except ValidationError:  # the field's own check names the place
                text = OUTCOME_PREFIX
            if labels.get(name, text) != text:
                raise ValueError(f'outcomes: "{name}" is the name of a label already. An outcome is a label itself.')
            labels = labels | {name: text}
        return given | {"labels": labels}

    @field_validator("labels")
    @classmethod
    def _some(cls, labels: dict[str, str]) -> dict[str, str]:
        if not labels:
            raise PydanticKnownError("missing")
        return labels

    @field_validator("name")
    @classmethod
    def _usable_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError("use letters, digits, _, . and -: it names a folder and an MLflow model.")
        return name

    @model_validator(mode="after")
    def _one_column_per_name(self) -> Self:
        self.check_names({"labels": list(self.labels), "source.keep": self.source.keep})
        where, labels = self.expressions()
        if self.outcomes and not self.source.time:
            raise ValueError("outcomes need source.time, from which each row's window runs.")
        for each in filter(None, (where, *labels.values())):
            for late in self.outcomes.keys() & each.columns:
                raise ValueError(
                    f"{each.origin} cannot read the outcome {late}, which comes later. That is a label itself: name it "
                    "in model.label or model.tasks."
                )
        if (name := self.source.samples) and not (
            (own := self.features.get(name))
            and own.stub_type
            and not own.discrete
            and own.width == 1
            and not own.is_sequence
            and not own.since
        ):
            raise ValueError(
                f'source.samples: "{name}" must be a stub that gives a number or a condition, without `since`, such as '
                '{type: expr, expr: "kind = 1", stub_type: true}.'
            )
        if not self.stored:
            raise ValueError("features: every feature is a stub.")
        if all(feature.since for feature in self.stored.values()):
            raise ValueError("features: every feature has `since`. To begin with a later day, give --start.")
        return self

    @property
    def beginnings(self) -> list[date]:
        """The days on which a feature or a join begins."""
        days = [*(feature.since for feature in self.features.values()), *(join.since for join in self.source.joins)]
        return sorted(set(filter(None, days)))

    def on(self, day: date) -> Self:
        """Without the features and joins whose `since` is later."""
        joins = [join for join in self.source.joins if (join.since or day) <= day]
        pipeline = self.without(self.absent_on(day))
        if len(joins) == len(self.source.joins):
            return pipeline
        return pipeline.with_fields(source=self.source.model_copy(update={"joins": joins}))

    def expressions(self) -> tuple[Expression | None, dict[str, Expression]]:
        """The filter, and each label."""
        where = Expression(self.source.where, "source.where") if self.source.where else None
        return where, {name: Expression(self.labels[name], f"labels.{name}") for name in self.prompt_labels}

    @property
    def prompt_labels(self) -> list[str]:
        """Those that a row's own columns give."""
        return [name for name in self.labels if name not in self.outcomes]

    def typed_columns(self) -> set[str]:
        """Those that hold the time, or a number for a label or a feature. To `is null`, their `NA` is null."""
        numbers = [label.numeric_columns("number") for label in self.expressions()[1].values()]
        raws = (feature.input for feature in self.features.values() if feature.type == "raw")
        return {*filter(None, [self.source.time])}.union(*numbers, *raws)

    def column_users(self) -> dict[str, str]:
        """Each raw column that the pipeline reads, with a key of the file that asks for it."""
        where, labels = self.expressions()
        users = {self.source.time: "source.time"} if self.source.time else {}
        for number, join in enumerate(self.source.joins):
            users |= dict.fromkeys(join.key, f"source.joins.{number}.key")
        for name, outcome in self.outcomes.items():
            users |= dict.fromkeys(outcome.key, f"outcomes.{name}.key")
        users |= dict.fromkeys(self.unique, "unique")
        users |= {sample.by: "source.sample.by"} if (sample := self.source.sample) and sample.by else {}
        for expression in filter(None, (where, *labels.values())):
            users |= dict.fromkeys(expression.columns, expression.origin)
        return users | dict.fromkeys(self.source.keep, "source.keep") | self.inputs()

    def id_columns(self) -> dict[str, IdColumn]:
        """The raw columns that hold ids, but for `source.exact_ids`."""
        source = self.source
        keys = [name for table in (*source.joins, *self.outcomes.values()) for name in table.key]
        if source.sample and source.sample.by:
            keys.append(source.sample.by)
        return find_id_columns(self, [*keys, *self.unique], source.normalize_ids, source.exact_ids)

    def meaning(self) -> dict[str, Any]:
        """Everything in the file that decides a partition's values."""
        chosen: dict[str, Any] = {"unique": self.unique} if self.unique else {}
        chosen |= {"sample": own.definition("negatives")} if (own := self.source.sample) and own.by else {}
        return {
            "source": self.source.data_spec() | {"joins": [join.data_spec() for join in self.source.joins]} | chosen,
            "labels": self.labels,
            "features": self.definitions(),
        }
