"""The shared bottom (Caruana, 1997): one MLP for all tasks, and a tower for each."""

from torch import Tensor

from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.multitask.base import MultiTaskModel


class SharedBottom(MultiTaskModel):
    reads_flat = ("deep.0.weight",)

    def __init__(self, config: MultiTaskModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.deep = self.mlp(inputs.width, *config.hidden)
        self.towers = self.towers_over(self.deep.width, inputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.towers([self.deep(flatten_inputs(embeddings, numbers))] * len(self.towers))
