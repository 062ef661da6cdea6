"""DCN V2 (Wang et al., 2021): cross layers with a whole matrix, or one of low rank."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from trainer.kernels.linear import OneDnnLinear
from trainer.models.base import RankingModel
from trainer.models.inputs import ModelInputs, flatten_inputs


class DCNv2(RankingModel):
    class Config(RankingModel.Config):
        cross_layers: PositiveInt = 2
        rank: PositiveInt | None = None
        structure: Literal["parallel", "stacked"] = "parallel"

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        width, self.stacked = inputs.width, config.structure == "stacked"
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, config.rank, bias=False), OneDnnLinear(config.rank, width))
            if config.rank
            else OneDnnLinear(width, width)
            for _ in range(config.cross_layers)
        )
        self.deep = self.mlp(width, *config.hidden)
        self.head = nn.Linear(self.deep.width + (0 if self.stacked else width), inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        crossed = first = flatten_inputs(embeddings, numbers)
        for layer in self.cross:
            crossed = first * layer(crossed) + crossed
        return self.head(self.deep(crossed) if self.stacked else torch.cat([crossed, self.deep(first)], 1))
