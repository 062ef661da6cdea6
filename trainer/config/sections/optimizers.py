"""The optimizers and the schedule of their rates, as the pipeline file gives them."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from features.runtime.sections import Section

DenseType = Literal["adam", "adamw", "adagrad", "adadelta", "rmsprop", "sgd"]
Share = Annotated[float, Field(ge=0, lt=1)]
BY_ROW, BY_VALUE = "by row", "by value"
SPARSE_STATE = {
    "sgd": (),
    "adagrad": (BY_VALUE,),
    "rowwise_adagrad": (BY_ROW,),
    "adam": (BY_VALUE, BY_VALUE),
    "partial_rowwise_adam": (BY_VALUE, BY_ROW),
    "lamb": (BY_VALUE, BY_VALUE),
    "partial_rowwise_lamb": (BY_VALUE, BY_ROW),
    "lars_sgd": (BY_VALUE,),
}
"""What each of fbgemm's fused optimizers keeps."""


class Schedule(Section):
    type: Literal["constant", "step", "exponential", "cosine"] = "constant"
    warmup_steps: int = Field(0, ge=0)
    steps: int | None = Field(None, gt=0)
    factor: float = Field(0.1, gt=0, le=1)
    floor: float = Field(0, ge=0, le=1)
    restarts: bool = False
    growth: int = Field(1, ge=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type != "constant" and not self.steps:
            raise ValueError(f"a {self.type} schedule needs `steps`, its period.")
        own = {"constant": set(), "cosine": {"steps", "floor", "restarts", "growth"}}.get(
            self.type, {"steps", "floor", "factor"}
        )
        if unused := self.definition("type", "warmup_steps").keys() - own:
            raise ValueError(f"{min(unused)} does not apply to a {self.type} schedule.")
        return self

    def at(self, step: int) -> float:
        """The share of the full rate, after this many steps."""
        if step < self.warmup_steps or not self.steps:
            return min(1, (step + 1) / (self.warmup_steps or 1))
        step, period = step - self.warmup_steps, self.steps
        if self.type != "cosine":
            return max(self.floor, self.factor ** (step // period if self.type == "step" else step / period))
        while self.restarts and step >= period:
            step, period = step - period if self.growth > 1 else step % period, period * self.growth
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * min(1, step / period))) / 2


class SparseOptimizer(Section):
    type: Literal[
        "adagrad", "rowwise_adagrad", "sgd", "adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb", "lars_sgd"
    ] = "adagrad"
    lr: float = Field(0.05, gt=0)
    schedule: Schedule | None = None

    @property
    def state(self) -> dict[str, str]:
        return {f"momentum{number}": kind for number, kind in enumerate(SPARSE_STATE[self.type], 1)}

    @property
    def stateless_when_idle(self) -> bool:
        """Whether a row without a gradient stays as it is. These are also the ones that fbgemm has for a CPU."""
        return self.type in ("sgd", "adagrad", "rowwise_adagrad")


class ParameterGroup(Section):
    """What it leaves out is as for the other parameters."""

    match: str
    type: DenseType | None = None
    lr: float | None = Field(None, ge=0)
    weight_decay: float | None = Field(None, ge=0)
    momentum: float | None = Field(None, ge=0, lt=1)
    schedule: Schedule | None = None


class DenseOptimizer(Section):
    type: DenseType = "adam"
    lr: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0, ge=0)
    momentum: float = Field(0, ge=0, lt=1)
    betas: tuple[Share, Share] = (0.9, 0.999)
    schedule: Schedule | None = None
    groups: list[ParameterGroup] = Field([])

    @model_validator(mode="after")
    def _momentum_applies(self) -> Self:
        for kind, momentum in [(self.type, self.momentum), *((g.type or self.type, g.momentum) for g in self.groups)]:
            if momentum and kind not in ("sgd", "rmsprop"):
                raise ValueError(f"momentum is for sgd and rmsprop, not {kind}.")
        if "betas" in self.definition() and not {self.type, *(g.type for g in self.groups)} & {"adam", "adamw"}:
            raise ValueError("betas are for adam and adamw.")
        return self
