"""Multi-gate mixture of experts (Ma et al., 2018): each task mixes the same experts by a gate of its own."""

from pydantic import PositiveInt
from torch import Tensor

from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.multitask.base import MultiTaskModel
from trainer.models.multitask.layers import MixtureOfExperts


class MMoE(MultiTaskModel):
    class Config(MultiTaskModel.Config):
        experts: PositiveInt = 4

    reads_flat = ("mixture.experts.*.0.weight", "mixture.gates.*")

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        experts = [self.mlp(inputs.width, *config.hidden) for _ in range(config.experts)]
        self.mixture = MixtureOfExperts(inputs.width, experts, len(inputs.tasks))
        self.towers = self.towers_over(experts[0].width, inputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.towers(self.mixture(flatten_inputs(embeddings, numbers)))
