"""The data sections of the pipeline file, checked as a whole."""

import re
from datetime import date
from typing import Any, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from features.feature_set import FeatureSet
from features.pipeline_file import DATA_SECTIONS, PipelineFile
from features.settings import Day, PathOrUri, Section
from features.source import SourceSpec
from features.sql import Expression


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
    labels: dict[str, str] = Field(min_length=1)
    fit: FitSpec = FitSpec()
    job: JobSpec = JobSpec()
    retention: RetentionSpec = RetentionSpec()
    holdout: str = "1d"
    """The trainer's, which fitting leaves out by default."""

    @classmethod
    def of(cls, file: PipelineFile) -> Self:
        train = file.content.get("train")
        holdout = {"holdout": str(train["holdout"])} if isinstance(train, dict) and "holdout" in train else {}
        holdout = {"holdout": "0d"} if isinstance(train, dict) and train.get("split") else holdout
        return cls.parse(file.sections(DATA_SECTIONS) | holdout, file.path)

    @model_validator(mode="before")
    @classmethod
    def _calendars_follow_the_source(cls, given: Any) -> Any:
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
        return given | {"features": features}

    @field_validator("name")
    @classmethod
    def _usable_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError("use letters, digits, _, . and -: it names a folder and an MLflow model.")
        return name

    @model_validator(mode="after")
    def _one_column_per_name(self) -> Self:
        self.check_names({"labels": list(self.labels), "source.keep": self.source.keep})
        self.expressions()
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
        return where, {name: Expression(text, f"labels.{name}") for name, text in self.labels.items()}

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
        for expression in filter(None, (where, *labels.values())):
            users |= dict.fromkeys(expression.columns, expression.origin)
        return users | dict.fromkeys(self.source.keep, "source.keep") | self.inputs()

    def meaning(self) -> dict[str, Any]:
        """Everything in the file that decides a partition's values."""
        return {
            "source": self.source.meaning() | {"joins": [join.meaning() for join in self.source.joins]},
            "labels": self.labels,
            "features": self.definitions(),
        }
