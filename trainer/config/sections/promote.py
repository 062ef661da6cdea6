"""The `promote:` section of the pipeline file."""

from typing import Self

from pydantic import Field, model_validator

from features.runtime.sections import Section
from trainer.config.sections.tasks import PAIRED, Monitored


class Rule(Section):
    """Holds the challenger against the champion, on all rows or on each value of a slice."""

    metric: Monitored = "auc"
    min_gain: float | None = None
    max_loss: float | None = None
    slice: str | None = None
    value: str | None = None
    min_rows: int = Field(100, gt=0)
    """A slice's value with fewer is not judged, unless it is the one named."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if (self.min_gain is None) == (self.max_loss is None):
            raise ValueError("give one of min_gain and max_loss.")
        if self.value is not None and not self.slice:
            raise ValueError("value needs the slice that it is of.")
        if self.slice and self.metric.partition("/")[0] in PAIRED:
            raise ValueError(f"{self.metric} is not computed by slice.")
        return self

    @property
    def least_gain(self) -> float:
        return -(self.max_loss or 0) if self.min_gain is None else self.min_gain


class PromoteSpec(Section):
    min_auc: float = Field(0.5, ge=0, le=1)
    max_auc_drop: float = Field(0.005, ge=-1, le=1)
    max_loss_rise: float = Field(0.01, ge=-1)
    """For a task that has no AUC, as a share of the champion's."""
    min_recall: float = Field(0, ge=0, le=1)
    max_recall_drop: float = Field(0.05, ge=-1, le=1)
    """For a retrieval model, as a share of the champion's."""
    min_rows: int = Field(100, ge=0)
    calibration: tuple[float, float] | None = None
    chance_margin: float | None = Field(0.02, ge=0, le=0.5)
    rules: list[Rule] = Field([])
    keep_champions: int = Field(3, ge=0)
    """How many former champions stay fit to roll back to."""

    @property
    def requires_skill(self) -> bool:
        """Whether a champion must beat the trivial baseline. A `min_auc` under 0.5 accepts one that does not."""
        return self.chance_margin is not None and self.min_auc >= 0.5

    @model_validator(mode="after")
    def _bounds_rise(self) -> Self:
        if self.calibration and not 0 <= self.calibration[0] < self.calibration[1]:
            raise ValueError("calibration is the least and the most of predicted over observed, such as [0.8, 1.25].")
        return self
