"""The `promote:` section: what a new version must achieve to become the champion."""

from typing import Self

from pydantic import Field, model_validator

from features.runtime.sections import Section
from trainer.config.sections.tasks import MetricName
from trainer.metrics.names import inputs_needed


class Rule(Section):
    """A comparison of the new version with the champion in one metric. Give either `min_gain` or `max_loss`.

    Rules are not applied while there is no champion.
    """

    metric: MetricName = "auc"
    """The metric to compare, such as `auc` or `logloss`, or `auc/buy` for the task `buy`.

    A rule without a slice about a later task's main metric replaces `max_auc_drop` or `max_loss_rise` for that task.
    """
    min_gain: float | None = None
    """The new version must be better than the champion by at least this much. For a loss or error, lower is better."""
    max_loss: float | None = None
    """The new version may be worse than the champion by at most this much, in the metric's units."""
    slice: str | None = None
    """A feature with few values, a label or a kept column. The rule must then hold for each of its values separately.

    If unset, the rule applies to all rows together.
    """
    value: str | None = None
    """Applies the rule to this one value of `slice`, however few rows it has."""
    min_rows: int = Field(100, gt=0)
    """Values of `slice` that have fewer rows than this are not compared."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.min_gain is None) == (self.max_loss is None):
            raise ValueError("give one of min_gain and max_loss.")
        if self.value is not None and not self.slice:
            raise ValueError("`value` needs `slice`, the feature or column that has that value.")
        if self.slice and inputs_needed(self.metric):
            raise ValueError(f"{self.metric} is not computed by slice.")
        return self

    @property
    def least_gain(self) -> float:
        """The smallest gain that passes. It is negative for `max_loss`."""
        return -(self.max_loss or 0) if self.min_gain is None else self.min_gain


class PromoteSpec(Section):
    """The limits of the promotion gate, which decides whether the newest model version becomes the champion.

    The champion is the version that has the MLflow alias `champion`, which serving and scoring use by default.
    `recmill promote` scores the new version and the champion on the same holdout rows. The new version must clearly
    beat a trivial baseline (a constant score, or the most popular items), and stay within these limits.
    `recmill promote --force` skips the gate.

    With several tasks, `max_auc_drop` and `max_loss_rise` apply to every task that both models have, and the other
    limits to the first task. Limits on the AUC apply only to a task that has one.

    ```yaml
    promote:
      min_rows: 5000
      calibration: [0.8, 1.25]
      rules:
        - {metric: logloss, min_gain: 0}
        - {metric: auc, slice: device, max_loss: 0.01}
    ```
    """

    min_auc: float = Field(0.5, ge=0, le=1)
    """The lowest AUC that passes. A value under 0.5 also switches off the comparison with the trivial baseline."""
    max_auc_drop: float = Field(0.005, ge=-1, le=1)
    """How far the new version's AUC may be below the champion's. A negative value demands a gain of that size."""
    max_loss_rise: float = Field(0.01, ge=-1)
    """For a task without an AUC: how far its `mse` or `logloss` may be above the champion's, as a share of that."""
    min_recall: float = Field(0, ge=0, le=1)
    """For a retrieval model: the recall, at the first `k`, that the new version must exceed."""
    max_recall_drop: float = Field(0.05, ge=-1, le=1)
    """For a retrieval model: how far its recall may be below the champion's, as a share of the champion's recall."""
    min_rows: int = Field(100, ge=0)
    """A version is refused if its holdout has fewer rows with the first task's label.

    With 0, a version that has no holdout is promoted without being evaluated. The limit applies to the deltas of
    `recmill stream` only if you set it.
    """
    calibration: tuple[float, float] | None = None
    """The lowest and the highest ratio of the mean score to the mean label that pass. If unset, it is not checked."""
    chance_margin: float | None = Field(0.02, ge=0, le=0.5)
    """The least by which an AUC must exceed 0.5 to count as better than chance.

    `null` switches off the comparison with the trivial baseline, for every kind of model. It also switches off the
    check that marks a day as broken when the champion scores near chance on it.
    """
    rules: list[Rule] = Field([])
    """Further comparisons with the champion, on any metric or slice. All of them must hold."""
    keep_champions: int = Field(3, ge=0)
    """How many former champions are kept with their checkpoints for `recmill rollback`, whatever `retention` says."""

    @property
    def requires_skill(self) -> bool:
        """Whether a champion must beat the trivial baseline. A `min_auc` under 0.5 waives this."""
        return self.chance_margin is not None and self.min_auc >= 0.5

    @model_validator(mode="after")
    def _check_calibration_bounds(self) -> Self:
        if self.calibration and not 0 <= self.calibration[0] < self.calibration[1]:
            raise ValueError(
                "calibration is the lowest and the highest allowed ratio of predicted to observed rate, such "
                "as [0.8, 1.25]."
            )
        return self
