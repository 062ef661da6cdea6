"""DC2VR, Alibaba's deconfounded conversion model: the influence of earlier tasks is removed from a later one."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from features.runtime.errors import RecmillError
from features.runtime.sections import Names
from trainer.models.inputs import ModelInputs
from trainer.models.multitask.base import DependentTasksModel, parent_tasks
from trainer.models.multitask.layers import TaskTowers


def orthonormalize(weight: Tensor) -> Tensor:
    """Gram-Schmidt on the columns, by way of Cholesky's factor, which unlike `qr` never flips a sign between steps."""
    with torch.autocast(weight.device.type, enabled=False):
        factor = torch.linalg.cholesky_ex(weight.T @ weight, upper=True)[0]
        return torch.linalg.solve_triangular(factor, weight, upper=True, left=False)


class Intervention(nn.Module):
    """h + (h R - s S) Rᵀ, where R and S span low-rank subspaces of the task's vector h and of the confounder s."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        # `own` is R and `theirs` is S, before they are made orthonormal. Stored weights have these names as keys.
        self.own = nn.Parameter(nn.init.orthogonal_(torch.empty(width, rank)))
        self.theirs = nn.Parameter(nn.init.orthogonal_(torch.empty(width, rank)))

    def forward(self, vector: Tensor, confounder: Tensor) -> Tensor:
        """[batch, width], [batch, width] -> [batch, width]. No gradient goes to the confounder."""
        basis = orthonormalize(self.own)
        return vector + (vector @ basis - confounder.detach() @ orthonormalize(self.theirs)) @ basis.T


class DC2VR(DependentTasksModel):
    """A task with parents has an intervention, whose confounder is the mean of the parents' final vectors."""

    class Config(DependentTasksModel.Config):
        """DC2VR is Alibaba's deconfounded conversion model. It follows TorchEasyRec's formula.

        A shared MLP (`hidden`) feeds a tower for each task. The influence of earlier tasks is then removed from a later
        task's vector, within a low-rank subspace.

        ```yaml
        model: {type: dc2vr, tower: [32], rank: 4}
        ```
        """

        interventions: dict[str, Names] | None = None
        """The earlier tasks whose influence is removed from each task, such as `{buy: [click]}`.

        If unset, they are all tasks before it.
        """
        rank: PositiveInt = 4
        """The dimension of the subspace. It may not exceed the width of a tower's last layer."""

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        width = self.tower_width
        if config.rank > width:
            raise RecmillError(f"model.rank cannot be greater than the width of a tower, which is {width}.")
        self.parents = parent_tasks(config.interventions, inputs, "interventions")
        self.interventions = nn.ModuleDict(
            {str(task): Intervention(width, config.rank) for task, parents in enumerate(self.parents) if parents}
        )
        self.heads = TaskTowers(nn.Linear(width, count) for count in inputs.tasks.values())

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, fields, dim], [batch, numbers] -> [batch, outputs]"""
        vectors = self.task_vectors(embeddings, numbers)
        for task, parents in enumerate(self.parents):
            if parents:
                confounder = torch.stack([vectors[parent] for parent in parents]).mean(0)
                vectors[task] = self.interventions[str(task)](vectors[task], confounder)
        return self.heads(vectors)
