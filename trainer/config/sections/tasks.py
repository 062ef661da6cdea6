"""What a model learns: its tasks and their losses, as the pipeline file gives them."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from features.runtime.errors import did_you_mean
from features.runtime.sections import Section, TypedSection
from trainer.losses.registry import LossFunction, registered_losses
from trainer.metrics.names import comparable_metrics, without_task
from trainer.metrics.registry import TaskKind
from trainer.metrics.top_k import TOP_K_METRICS, is_top_k

LossClass = type[LossFunction]
_LOSSES = registered_losses()


def _check_comparable(name: str) -> str:
    metric = without_task(name)
    if metric not in comparable_metrics() and not is_top_k(name):
        known = [*comparable_metrics(), *(f"{top_k}_at_10" for top_k in TOP_K_METRICS)]
        raise ValueError(f'unknown metric "{metric}". {did_you_mean(metric, known, "metrics")}')
    return name


MetricName = Annotated[str, AfterValidator(_check_comparable)]
"""A metric by which models are compared: a plain name for the first task, or `<metric>/<task>`."""


class Loss(TypedSection):
    """A `loss:` section. It has the keys of all losses, and each loss in `trainer.losses` takes some of them."""

    type: str = "binary_cross_entropy"
    label_smoothing: float = Field(0, ge=0, lt=1)
    classes: int = Field(2, ge=2, le=10_000)
    gamma: float = Field(2, ge=0)
    alpha: float | None = Field(None, ge=0, le=1)
    session: str | None = None

    keys_by_type = {name: loss.option_names() for name, loss in _LOSSES.items()}  # noqa: RUF012

    @property
    def function_class(self) -> LossClass:
        """The `LossFunction` class that is registered for `type`."""
        return _LOSSES[self.type]

    def function(self) -> LossFunction:
        """Returns the callable that computes the loss."""
        return self.function_class(**{key: getattr(self, key) for key in self.keys_by_type[self.type]})

    @property
    def kind(self) -> TaskKind:
        """The kind of label that the loss applies to."""
        if self.function_class.predicts_number:
            return "number"
        return "classes" if self.classes > 2 else "binary"

    @property
    def outputs(self) -> int:
        """How many model outputs a task with this loss has."""
        return self.classes if self.function_class.output_per_class else 1


class TaskSpec(Section):
    """An entry of `model.tasks`. `label` defaults to the task's name."""

    label: str | None = None
    loss: Loss | None = None
    weight: float = Field(1, ge=0)
    min_weight: float | None = Field(None, ge=0)
    """The lower bound of the task's Pareto weight."""
    space: str | None = None
    """A label or column. Only the rows where its value is above 0 count for the task."""
    sample_weight: str | None = None
    metrics: list[str] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.min_weight or 0) > self.weight:
            raise ValueError("min_weight cannot be over weight.")
        return self


def _as_mapping(tasks: Any) -> Any:
    """Accepts a list of names, and names without settings."""
    if isinstance(tasks, list) and all(isinstance(name, str) for name in tasks):
        return {name: {} for name in tasks}
    if isinstance(tasks, dict):
        return {name: {} if spec is None else spec for name, spec in tasks.items()}
    return tasks


TaskSpecs = Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], TaskSpec], BeforeValidator(_as_mapping)]
