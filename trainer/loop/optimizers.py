"""The dense model's optimizers, by parameter group."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from features.runtime.errors import RecmillError
from trainer.config.sections.optimizers import DenseOptimizer, ParameterGroup, Schedule

OPTIMIZER_CLASSES: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
    "sgd": torch.optim.SGD,
}


class DenseOptimizers:
    """A parameter belongs to the first group that matches its name."""

    def __init__(self, model: nn.Module, settings: DenseOptimizer, schedule: Schedule) -> None:
        left = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizers = list[tuple[torch.optim.Optimizer, float, Schedule]]()
        self.parameters: dict[str, tuple[Tensor, torch.optim.Optimizer]] = {}
        self.kinds: dict[str, str] = {}
        for number, group in enumerate([*settings.groups, ParameterGroup(match="*")]):
            members = {name: left.pop(name) for name in list(left) if fnmatchcase(name, group.match)}
            if not members and number < len(settings.groups):
                raise RecmillError(
                    f'train.dense_optimizer.groups.{number}: "{group.match}" matches no parameter that an earlier '
                    f"group leaves. They are: {', '.join(left)}."
                )
            if members:
                own = settings.model_copy(update={key: value for key, value in group if value is not None})
                more: dict[str, Any] = {"momentum": own.momentum} if own.type in ("sgd", "rmsprop") else {}
                more |= {"betas": own.betas} if own.type in ("adam", "adamw") else {}
                optimizer = OPTIMIZER_CLASSES[own.type](
                    members.values(), lr=own.lr, weight_decay=own.weight_decay, **more
                )
                self.optimizers.append((optimizer, own.lr, own.schedule or schedule))
                self.parameters |= {name: (weight, optimizer) for name, weight in members.items()}
                self.kinds |= dict.fromkeys(
                    members, own.type + " with momentum" * (own.type == "rmsprop" and own.momentum > 0)
                )

    def step(self, steps_before: int) -> None:
        """The rate is a function of the step alone, so a schedule has no state to lose."""
        for optimizer, lr, schedule in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr * schedule.at(steps_before)
            optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{part}": tensor
            for name, (weight, optimizer) in self.parameters.items()
            for part, tensor in optimizer.state.get(weight, {}).items()
            if tensor is not None
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, _, part = key.partition("/")
            weight, optimizer = self.parameters[name]
            optimizer.state[weight][part] = tensor.clone() if part == "step" else tensor.to(weight, copy=True)
