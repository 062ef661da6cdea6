"""The trainer's sections of the pipeline file. Checking them does not load torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, field_validator

from features.errors import RecmillError, nearest
from features.feature_set import FeatureSet
from features.meanings import as_a_model_sees
from features.pipeline import DataPipeline
from features.pipeline_file import MODEL_SECTIONS, PipelineFile
from features.quality import QualitySpec
from features.settings import PathOrUri, Section
from features.tracking_uri import tracking_uri
from trainer.data.columns import stored_column
from trainer.gate_settings import PromoteSpec
from trainer.models import MODEL_TYPES
from trainer.segments import Split
from trainer.serving_settings import ExportSpec, ServeSpec
from trainer.train_settings import MetricsSpec, TrainSpec


class ModelSpec(Section):
    """Keys that are not named here are the model's own options, which its class checks."""

    model_config = ConfigDict(extra="allow")

    type: str
    label: str | None = None

    @field_validator("type")
    @classmethod
    def _known_type(cls, kind: str) -> str:
        if kind not in MODEL_TYPES:
            raise ValueError(f'unknown type "{kind}". {nearest(kind, MODEL_TYPES, "types")}')
        return kind


class TrackingSpec(Section):
    uri: str | None = None
    artifacts: PathOrUri | None = None
    report: bool = True


class _ModelSections(Section):
    model: ModelSpec
    train: TrainSpec = TrainSpec()
    metrics: MetricsSpec = MetricsSpec()
    export: ExportSpec = ExportSpec()
    serve: ServeSpec = ServeSpec()
    tracking: TrackingSpec = TrackingSpec()
    promote: PromoteSpec = PromoteSpec()
    quality: QualitySpec = QualitySpec()


@dataclass(frozen=True)
class MetricColumns:
    """The `metrics:` section, as stored columns."""

    group: str | None = None
    target: str | None = None
    slices: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each with the words that its rows stand for, if it has a vocabulary."""


@dataclass(frozen=True)
class Pipeline:
    """A whole pipeline file."""

    path: Path
    data: DataPipeline
    model: ModelSpec
    train: TrainSpec
    metrics: MetricsSpec
    export: ExportSpec
    serve: ServeSpec
    tracking: TrackingSpec
    promote: PromoteSpec
    quality: QualitySpec
    content: dict[str, Any]
    """As the file has it, after any --set."""

    @classmethod
    def of(cls, file: PipelineFile) -> "Pipeline":
        data = DataPipeline.of(file)
        sections = _ModelSections.parse(file.sections(MODEL_SECTIONS), file.path)
        label = sections.model.label
        if label is not None and label not in data.labels:
            raise RecmillError(
                f'{file.path.name}: model.label: no label "{label}". {nearest(label, data.labels, "labels")}'
            )
        if sections.train.holdout.endswith("h") and not data.source.time:
            raise RecmillError(
                f"{file.path.name}: train.holdout in hours needs source.time. Use days, or a share (20%)."
            )
        for name in sections.train.tables.keys() - data.tables.keys():
            raise RecmillError(
                f'{file.path.name}: train.tables: no table "{name}". {nearest(name, data.tables, "tables")}'
            )
        group, target = sections.metrics.group_by, sections.metrics.target
        ruled = {f"promote.rules.{number}": rule.metric for number, rule in enumerate(sections.promote.rules)}
        for key, metric in {"train.monitor": sections.train.monitor, **ruled}.items():
            if not {"gauc": group, "xauc": target, "grouped_xauc": group and target}.get(metric, True):
                raise RecmillError(f"{file.path.name}: {key}: {metric} needs metrics.group_by or metrics.target.")
        for name in sections.quality.features.keys() - (known := {*data.stored, *data.tables, *data.labels}):
            raise RecmillError(
                f'{file.path.name}: quality.features: no feature "{name}". {nearest(name, known, "names")}'
            )
        pipeline = cls(file.path, data, **dict(sections), content=file.content)
        _ = pipeline.metric_columns, pipeline.weight_column, pipeline.split, pipeline.gate_columns(data)
        return pipeline

    @property
    def metric_columns(self) -> MetricColumns:
        return self.metric_columns_for(self.data)

    def gate_columns(self, fitted: FeatureSet) -> MetricColumns:
        """Just what the rules of `promote:` need."""
        rules = self.promote.rules
        found = self.metric_columns_for(fitted, {rule.slice: "promote.rules" for rule in rules if rule.slice})
        paired = any(rule.metric in ("gauc", "xauc", "grouped_xauc") for rule in rules)
        return found if paired else MetricColumns(slices=found.slices)

    def metric_columns_for(self, fitted: FeatureSet, slices: dict[str, str] | None = None) -> MetricColumns:
        """`slices` has each with the key that names it, in place of those of `metrics:`."""
        data, wanted = self.data, self.metrics
        slices = dict.fromkeys(wanted.slices, "metrics.slices") if slices is None else slices

        def words(name: str) -> dict[str, str]:
            vocabulary = fitted.features[name].vocabulary if name in fitted.features else {}
            return {"1": "(unknown)"} | {str(row): word for word, row in vocabulary.items()} if vocabulary else {}

        return MetricColumns(
            wanted.group_by and stored_column(data, wanted.group_by, "metrics.group_by", "id"),
            wanted.target and stored_column(data, wanted.target, "metrics.target", "number"),
            {stored_column(data, name, key, "slice"): words(name) for name, key in slices.items()},
        )

    @property
    def weight_column(self) -> str | None:
        name = self.train.sample_weight
        return name and stored_column(self.data, name, "train.sample_weight", "number")

    @property
    def split(self) -> Split | None:
        if (spec := self.train.split) is None:
            return None
        if spec.by:
            return Split(0, spec.validation, by=stored_column(self.data, spec.by, "train.split.by", "id"))
        return Split(spec.test, spec.validation, spec.seed)

    @property
    def label(self) -> str:
        """The label that the model learns."""
        if len(self.learnable_labels) > 1:
            raise RecmillError(f"{self.path.name}: set model.label to one of {', '.join(self.data.labels)}.")
        return self.learnable_labels[0]

    @property
    def learnable_labels(self) -> list[str]:
        others = [name for name in self.data.labels if name not in (self.train.sample_weight, self.metrics.target)]
        return [self.model.label] if self.model.label else others or list(self.data.labels)

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The definitions of the model's features and label."""
        return self.inputs_of(self.data, [self.label])

    @staticmethod
    def inputs_of(data: DataPipeline, labels: list[str]) -> dict[str, Any]:
        return as_a_model_sees(data.meaning(), data.features, [*labels, *data.labels_read()])

    @property
    def tracking_uri(self) -> str:
        return tracking_uri(self.path, self.tracking.uri)
