"""MaskNet (Wang et al., 2021): each row's own embeddings make a mask, which multiplies a layer's input."""

from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from trainer.models.base import NORM_EPSILON, RankingModel
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.layers.mlp import Mlp


class MaskBlock(nn.Module):
    def __init__(self, guide: int, width: int, outputs: int, ratio: float) -> None:
        super().__init__()
        self.mask = Mlp(guide, max(1, round(width * ratio)), outputs=width)
        self.layer = nn.Sequential(nn.Linear(width, outputs, bias=False), nn.LayerNorm(outputs), nn.ReLU())

    def forward(self, guide: Tensor, values: Tensor) -> Tensor:
        return self.layer(self.mask(guide) * values)


class MaskNet(RankingModel):
    class Config(RankingModel.Config):
        blocks: PositiveInt = 2
        block_dim: PositiveInt = 64
        ratio: PositiveFloat = 1
        structure: Literal["parallel", "serial"] = "parallel"

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.serial, width = config.structure == "serial", inputs.width
        self.field_norm = nn.LayerNorm(inputs.dim, eps=NORM_EPSILON)
        self.blocks = nn.ModuleList(
            MaskBlock(width, config.block_dim if self.serial and number else width, config.block_dim, config.ratio)
            for number in range(config.blocks)
        )
        self.top = self.mlp(
            config.block_dim * (1 if self.serial else config.blocks), *config.hidden, outputs=inputs.outputs
        )

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        guide, values = flatten_inputs(embeddings, numbers), flatten_inputs(self.field_norm(embeddings), numbers)
        if not self.serial:
            return self.top(torch.cat([block(guide, values) for block in self.blocks], 1))
        for block in self.blocks:
            values = block(guide, values)
        return self.top(values)
