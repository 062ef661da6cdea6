"""xDeepFM (Lian et al., 2018): a compressed interaction network, beside a linear model and an MLP."""

from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn

from features.runtime.errors import RecmillError
from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs
from trainer.models.ranking.wide import Wide


class CIN(nn.Module):
    """Each layer's vectors are weighted sums of the products of the last layer's with the fields, value by value."""

    def __init__(self, fields: int, sizes: Sizes) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(last * fields, own, bias=False) for last, own in pairwise((fields, *sizes))
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """[batch, fields, dim] to the sum of each vector of every layer, [batch, sum(sizes)]."""
        first = last = embeddings.mT
        sums = []
        for layer in self.layers:
            last = layer((last[..., None] * first[:, :, None]).flatten(2))
            sums.append(last.sum(1))
        return torch.cat(sums, 1)


class XDeepFM(RankingModel):
    class Config(RankingModel.Config):
        cin: Sizes = Field((16, 16), min_length=1)

    first_order = True

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.wide, self.cin_group, self.deep_group = Wide(inputs), inputs.group("cin"), inputs.group("deep")
        if not self.cin_group.fields:
            raise RecmillError("model.groups.cin needs a feature with an embedding.")
        self.cin, self.head = CIN(self.cin_group.fields, config.cin), nn.Linear(sum(config.cin), inputs.outputs, False)
        self.deep = self.mlp(self.deep_group.width, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors, _ = self.cin_group(embeddings[:, :, : self.config.embedding_dim], numbers)
        deep = self.deep(self.deep_group.flat(embeddings, numbers))
        return self.wide(embeddings, numbers) + self.head(self.cin(vectors)) + deep
