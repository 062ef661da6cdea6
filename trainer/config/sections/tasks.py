"""What a model learns: its tasks and their losses, as the pipeline file gives them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from features.runtime.errors import did_you_mean
from features.runtime.sections import Section, TypedSection

HIGHER_IS_BETTER = ("auc", "pr_auc", "gauc", "xauc", "grouped_xauc", "accuracy")
PAIRED = ("gauc", "xauc", "grouped_xauc")
MONITORED = (*HIGHER_IS_BETTER, "logloss", "ne", "mae", "mse")
METRICS = {
    "binary": (
        "auc",
        "logloss",
        "pr_auc",
        "gauc",
        "ne",
        "calibration",
        "xauc",
        "grouped_xauc",
        "mae",
        "mse",
        "accuracy",
    ),
    "classes": ("logloss", "accuracy"),
    "number": ("mse", "mae", "xauc", "grouped_xauc"),
}
"""By kind of task. A task is judged by its first."""


AT_K = ("recall", "hit_rate", "ndcg", "mrr", "coverage")
"""A retrieval model's, as in `recall_at_10`."""


def is_at_k(name: str) -> bool:
    metric, _, k = name.partition("_at_")
    return metric in AT_K and k.isdecimal()


def _monitored(name: str) -> str:
    if (metric := name.partition("/")[0]) not in MONITORED and not is_at_k(name):
        known = [*MONITORED, *(f"{each}_at_10" for each in AT_K)]
        raise ValueError(f'unknown metric "{metric}". {did_you_mean(metric, known, "metrics")}')
    return name


Monitored = Annotated[str, AfterValidator(_monitored)]
"""A metric of the first task, or `<metric>/<task>`."""


def higher_is_better(metric: str) -> bool:
    return metric.partition("/")[0] in HIGHER_IS_BETTER or is_at_k(metric)


class Loss(TypedSection):
    type: str = "binary_cross_entropy"
    label_smoothing: float = Field(0, ge=0, lt=1)
    classes: int = Field(2, ge=2, le=10_000)
    gamma: float = Field(2, ge=0)
    alpha: float | None = Field(None, ge=0, le=1)
    session: str | None = None

    keys_by_type = {  # noqa: RUF012
        "binary_cross_entropy": ("label_smoothing",),
        "softmax_cross_entropy": ("label_smoothing", "classes"),
        "focal": ("gamma", "alpha"),
        "l2": (),
        "jrc": ("alpha", "session"),
    }

    @property
    def kind(self) -> Literal["binary", "classes", "number"]:
        return "number" if self.type == "l2" else "classes" if self.classes > 2 else "binary"

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for it."""
        return self.classes if self.type in ("softmax_cross_entropy", "jrc") else 1


class TaskSpec(Section):
    label: str | None = None
    loss: Loss | None = None
    weight: float = Field(1, ge=0)
    min_weight: float | None = Field(None, ge=0)
    space: str | None = None
    sample_weight: str | None = None
    metrics: list[str] | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if (self.min_weight or 0) > self.weight:
            raise ValueError("min_weight cannot be over weight.")
        return self


def _by_name(given: Any) -> Any:
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        return {name: {} for name in given}
    return {name: {} if own is None else own for name, own in given.items()} if isinstance(given, dict) else given


TaskSpecs = Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], TaskSpec], BeforeValidator(_by_name)]
