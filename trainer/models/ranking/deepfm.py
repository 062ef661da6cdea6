"""DeepFM (Guo et al., 2017): a factorization machine and an MLP over the same embeddings."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from trainer.kernels.factorization_machine import deepfm_inputs, sum_pairwise_dots
from trainer.models.base import RankingModel
from trainer.models.inputs import ModelInputs
from trainer.models.ranking.wide import Wide


class DeepFM(RankingModel):
    first_order, starts_as_he = True, False
    reads_flat = ("deep.0.weight",)

    def __init__(self, config: RankingModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.dim, self.fused = config.embedding_dim, inputs.outputs == 1 and not inputs.groups
        self.fm_group, self.deep_group = inputs.group("fm"), inputs.group("deep")
        if self.fused:
            self.number_weights = nn.Parameter(torch.zeros(inputs.numbers))
        else:
            # With a scale for each output: the same number added to every class's logit would cancel out.
            self.wide, self.scales = Wide(inputs), nn.Parameter(torch.ones(inputs.outputs))
        self.deep = self.mlp(self.deep_group.width, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        if self.fused:
            machine, flat = deepfm_inputs(embeddings, numbers, self.dim)
            return (machine + numbers @ self.number_weights)[:, None] + self.deep(flat)
        pairs = sum_pairwise_dots(self.fm_group(embeddings, numbers)[0][:, :, : self.dim])[:, None] * self.scales
        return self.wide(embeddings, numbers) + pairs + self.deep(self.deep_group.flat(embeddings, numbers))

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        return (columns := super().input_columns(fields, numbers)) and columns | {"number_weights": numbers}
