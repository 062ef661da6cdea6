"""What a loss of a ranker's task is, and the registry that finds one by its `type` in the pipeline file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, TypeVar

from trainer.metrics.registry import import_all_modules

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LossFunction(ABC):
    """A dataclass whose fields are the keys of the `loss:` section that it takes. Decorate it with `register_loss`."""

    name: ClassVar[str]
    predicts_number: ClassVar[bool] = False
    """Whether the label is any number. Otherwise it is a class, by default 0 or 1."""
    output_per_class: ClassVar[bool] = False
    """Whether the model gives one output for each class. Otherwise it gives a single output."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """Metrics that its tasks report, beside the standard ones."""
    needs_whole_sessions: ClassVar[bool] = False
    """Whether a `session`'s rows must share a batch. If so, shuffling is refused and scattered rows get a warning."""

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        """Returns the keys of the `loss:` section that it takes, beside `type`."""
        return tuple(field.name for field in fields(cls))

    @abstractmethod
    def __call__(self, outputs: Tensor, labels: Tensor, weights: Tensor, sessions: Tensor | None = None) -> Tensor:
        """Returns the weighted sum of the rows' losses, from outputs [rows, outputs] and other tensors [rows].

        A row that does not count has weight 0. A loss with a `session` option is given `sessions`: for each row a
        number below `rows`, which is the same for the rows of one session.
        """


AnyLossClass = TypeVar("AnyLossClass", bound=type[LossFunction])
_registered: dict[str, type[LossFunction]] = {}


def register_loss(loss: AnyLossClass) -> AnyLossClass:
    """A class decorator that makes a loss's name valid in pipeline files."""
    _registered[loss.name] = loss
    return loss


def registered_losses() -> dict[str, type[LossFunction]]:
    """Returns each loss's class by its name."""
    import_all_modules("trainer.losses")
    return _registered
