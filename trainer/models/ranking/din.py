"""The Deep Interest Network (Zhou et al., 2018): an MLP with Dice, over sequences that attend to the candidate.

The attention is `trainer.layers.sequences.Din`. Any model may have it, and this one has it by default.
"""

from torch import Tensor

from trainer.models.base import Activation, RankingModel
from trainer.models.inputs import ModelInputs, flatten_inputs


class DIN(RankingModel):
    class Config(RankingModel.Config):
        activation: Activation = "dice"

    reads_flat = ("deep.0.weight",)

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.deep = self.mlp(inputs.width, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.deep(flatten_inputs(embeddings, numbers))
