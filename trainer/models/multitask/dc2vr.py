"""DC2VR, Alibaba's deconfounded conversion model: what earlier tasks know is taken out of a later one's vector."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from features.runtime.errors import RecmillError
from features.runtime.sections import Names
from trainer.models.inputs import ModelInputs
from trainer.models.multitask.base import BranchedModel, earlier_tasks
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
        self.own, self.theirs = (nn.Parameter(nn.init.orthogonal_(torch.empty(width, rank))) for _ in range(2))

    def forward(self, values: Tensor, confounder: Tensor) -> Tensor:
        own = orthonormalize(self.own)
        return values + (values @ own - confounder.detach() @ orthonormalize(self.theirs)) @ own.T


class DC2VR(BranchedModel):
    class Config(BranchedModel.Config):
        interventions: dict[str, Names] | None = None
        rank: PositiveInt = 4

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        if config.rank > (width := self.width):
            raise RecmillError(f"model.rank cannot be over the width of a tower, {width}.")
        self.sources = earlier_tasks(config.interventions, inputs, "interventions")
        self.interventions = nn.ModuleDict(
            {str(number): Intervention(width, config.rank) for number, own in enumerate(self.sources) if own}
        )
        self.heads = TaskTowers(nn.Linear(width, own) for own in inputs.tasks.values())

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors = self.branches(embeddings, numbers)
        for number, intervention in self.interventions.items():
            confounder = torch.stack([vectors[each] for each in self.sources[int(number)]]).mean(0)
            vectors[int(number)] = intervention(vectors[int(number)], confounder)
        return self.heads(vectors)
