"""Wide & Deep (Cheng et al., 2016): a linear model that memorises, beside an MLP that generalises."""

from torch import Tensor

from trainer.models.base import RankingModel
from trainer.models.inputs import ModelInputs
from trainer.models.ranking.wide import Wide


class WideAndDeep(RankingModel):
    first_order = True
    reads_flat = ("deep.0.weight",)

    def __init__(self, config: RankingModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.wide, self.deep_group = Wide(inputs), inputs.group("deep")
        self.deep = self.mlp(self.deep_group.width, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.wide(embeddings, numbers) + self.deep(self.deep_group.flat(embeddings, numbers))
