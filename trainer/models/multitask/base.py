"""What the multi-task models have in common."""

from collections.abc import Mapping, Sequence

from pydantic import NonNegativeInt
from torch import Tensor, nn

from features.runtime.errors import RecmillError, did_you_mean
from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.multitask.layers import MixtureOfExperts, TaskTowers


class MultiTaskModel(RankingModel):
    class Config(RankingModel.Config):
        tower: Sizes = (32,)

    def towers_over(self, width: int, inputs: ModelInputs) -> TaskTowers:
        return TaskTowers(self.mlp(width, *self.config.tower, outputs=own) for own in inputs.tasks.values())


def earlier_tasks(given: Mapping[str, Sequence[str]] | None, inputs: ModelInputs, key: str) -> list[list[int]]:
    """For each task, the numbers of those that it depends on. By default they are all before it."""
    names = list(inputs.tasks)
    if given is None:
        return [list(range(number)) for number in range(len(names))]
    for name, sources in given.items():
        for unknown in (each for each in (name, *sources) if each not in names):
            raise RecmillError(f'model.{key}: no task "{unknown}". {did_you_mean(unknown, names, "tasks")}')
        for later in (each for each in sources if names.index(each) >= names.index(name)):
            raise RecmillError(f"model.{key}: {name} depends on {later}, which must then come before it in the tasks.")
    return [list(map(names.index, given.get(name, ()))) for name in names]


class BranchedModel(MultiTaskModel):
    """A shared MLP, then experts if there are any, then a tower for each task, whose outputs a subclass relates."""

    class Config(MultiTaskModel.Config):
        experts: NonNegativeInt = 0
        expert: Sizes = (32,)

    reads_flat = ("deep.0.weight",)

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.deep = self.mlp(inputs.width, *config.hidden)
        mixed = [self.mlp(self.deep.width, *config.expert) for _ in range(config.experts)]
        self.mixture = MixtureOfExperts(self.deep.width, mixed, len(inputs.tasks)) if mixed else None
        towers = [self.mlp((mixed[0] if mixed else self.deep).width, *config.tower) for _ in inputs.tasks]
        self.towers, self.width = nn.ModuleList(towers), towers[0].width

    def branches(self, embeddings: Tensor, numbers: Tensor) -> list[Tensor]:
        """Each task's [batch, width]."""
        shared = self.deep(flatten_inputs(embeddings, numbers))
        inputs = self.mixture(shared) if self.mixture else [shared] * len(self.towers)
        return [tower(own) for tower, own in zip(self.towers, inputs, strict=True)]
