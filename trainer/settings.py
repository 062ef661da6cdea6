"""The trainer's sections of the pipeline file. Checking them does not load torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from features.errors import RecmillError, nearest
from features.meanings import as_a_model_sees
from features.pipeline import DataPipeline
from features.pipeline_file import MODEL_SECTIONS, PipelineFile
from features.settings import PathOrUri, Section
from trainer.models import MODEL_TYPES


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


class SparseOptimizer(Section):
    type: Literal["adagrad", "rowwise_adagrad", "sgd"] = "adagrad"
    lr: float = Field(0.05, gt=0)


class DenseOptimizer(Section):
    type: Literal["adam", "adagrad", "sgd"] = "adam"
    lr: float = Field(1e-3, gt=0)


class TrainSpec(Section):
    batch_size: int = Field(256, gt=0)
    seed: int = Field(0, ge=0, lt=2**63)
    holdout: str = "1d"
    epochs: int = Field(1, gt=0)
    shuffle: bool | None = None
    embedding_l2: float = Field(0.1, ge=0)
    sparse_optimizer: SparseOptimizer = SparseOptimizer()
    dense_optimizer: DenseOptimizer = DenseOptimizer()
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @field_validator("holdout")
    @classmethod
    def _has_a_unit(cls, holdout: str) -> str:
        if not re.fullmatch(r"\d{1,5}[dh]|\d\d?(\.\d+)?%", holdout):
            raise ValueError(f'expected days (7d), hours (2h) or a share of the rows (20%), not "{holdout}".')
        return holdout

    @property
    def shuffled(self) -> bool:
        return self.epochs > 1 if self.shuffle is None else self.shuffle


class TrackingSpec(Section):
    uri: str | None = None
    artifacts: PathOrUri | None = None


class PromoteSpec(Section):
    min_auc: float = Field(0.5, ge=0, le=1)
    max_auc_drop: float = Field(0.005, ge=-1, le=1)


class _ModelSections(Section):
    model: ModelSpec
    train: TrainSpec = TrainSpec()
    tracking: TrackingSpec = TrackingSpec()
    promote: PromoteSpec = PromoteSpec()


@dataclass(frozen=True)
class Pipeline:
    """A whole pipeline file."""

    path: Path
    data: DataPipeline
    model: ModelSpec
    train: TrainSpec
    tracking: TrackingSpec
    promote: PromoteSpec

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
        return cls(file.path, data, **dict(sections))

    @property
    def label(self) -> str:
        """The label that the model learns."""
        if self.model.label is None and len(self.data.labels) > 1:
            raise RecmillError(f"{self.path.name}: set model.label to one of {', '.join(self.data.labels)}.")
        return self.model.label or next(iter(self.data.labels))

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The definitions of the model's features and label."""
        return as_a_model_sees(self.data.meaning(), self.data.features, [self.label, *self.data.labels_read()])

    @property
    def tracking_uri(self) -> str:
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return uri
        uri = self.tracking.uri or "sqlite:///mlflow.db"
        return f"sqlite:///{self.path.parent / uri.removeprefix('sqlite:///')}" if uri.startswith("sqlite:///") else uri
