"""The `promote:` section: what a new version must achieve to become the champion."""

from typing import Self

from pydantic import Field, model_validator

from features.runtime.sections import Section
from trainer.config.sections.tasks import MetricName
from trainer.metrics.names import inputs_needed


class Rule(Section):
    """A bound on the challenger's gain over the champion in one metric, on all rows or on each value of a slice."""

    metric: MetricName = "auc"
    min_gain: float | None = None
    """The least by which the challenger's metric must be better than the champion's."""
    max_loss: float | None = None
    """The most by which the challenger's metric may be worse. It has nothing to do with the loss function."""
    slice: str | None = None
    value: str | None = None
    min_rows: int = Field(100, gt=0)
    """A slice's value with fewer rows is not judged, unless `value` names it."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.min_gain is None) == (self.max_loss is None):
            raise ValueError("give one of min_gain and max_loss.")
        if self.value is not None and not self.slice:
            raise ValueError("value needs the slice that it is of.")
        if self.slice and inputs_needed(self.metric):
            raise ValueError(f"{self.metric} is not computed by slice.")
        return self

    @property
    def least_gain(self) -> float:
        """The smallest gain that passes. It is negative for `max_loss`."""
        return -(self.max_loss or 0) if self.min_gain is None else self.min_gain


class PromoteSpec(Section):
    """The gate's thresholds."""

    min_auc: float = Field(0.5, ge=0, le=1)
    """The lowest AUC that passes. A value under 0.5 also waives the comparison with the trivial baseline."""
    max_auc_drop: float = Field(0.005, ge=-1, le=1)
    max_loss_rise: float = Field(0.01, ge=-1)
    """For a task that has no AUC: how much the loss may rise, as a share of the champion's loss."""
    min_recall: float = Field(0, ge=0, le=1)
    max_recall_drop: float = Field(0.05, ge=-1, le=1)
    """For a retrieval model: how much the recall may fall, as a share of the champion's recall."""
    min_rows: int = Field(100, ge=0)
    calibration: tuple[float, float] | None = None
    """The lowest and highest mean prediction allowed, as multiples of the mean label."""
    chance_margin: float | None = Field(0.02, ge=0, le=0.5)
    """An AUC within this of 0.5 counts as chance. None waives the comparison with the trivial baseline."""
    rules: list[Rule] = Field([])
    keep_champions: int = Field(3, ge=0)
    """How many former champions are kept, so that they can be rolled back to."""

    @property
    def requires_skill(self) -> bool:
        """Whether a champion must beat the trivial baseline. A `min_auc` under 0.5 waives this."""
        return self.chance_margin is not None and self.min_auc >= 0.5

    @model_validator(mode="after")
    def _check_calibration_bounds(self) -> Self:
        if self.calibration and not 0 <= self.calibration[0] < self.calibration[1]:
            raise ValueError("calibration is the least and the most of predicted over observed, such as [0.8, 1.25].")
        return self
