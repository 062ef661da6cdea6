"""Embeddings of numbers. Each takes a feature's numbers [batch, width] and gives [batch, vectors, dim]."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from trainer.config.sections.model import NumberEmbedding
from trainer.models.layers.mlp import Mlp


class AutoDis(nn.Module):
    """Guo et al. (2021): each number falls softly into learnt buckets, and gets the mix of their vectors."""

    def __init__(self, spec: NumberEmbedding, width: int, dim: int) -> None:
        super().__init__()
        self.vectors, self.temperature, self.skip = width, spec.temperature, spec.skip
        self.first = nn.Parameter(torch.randn(width, spec.buckets))
        self.second = nn.Parameter(torch.randn(width, spec.buckets, spec.buckets) / spec.buckets**0.5)
        self.buckets = nn.Parameter(torch.randn(width, spec.buckets, dim) * 0.1)

    def forward(self, numbers: Tensor) -> Tensor:
        hidden = leaky_relu(numbers[..., None] * self.first)
        shares = (torch.einsum("bnh,nhk->bnk", hidden, self.second) + self.skip * hidden) / self.temperature
        return torch.einsum("bnk,nkd->bnd", shares.softmax(2), self.buckets)


class MlpEmbedding(nn.Module):
    vectors = 1

    def __init__(self, spec: NumberEmbedding, width: int, dim: int) -> None:
        super().__init__()
        self.layers = Mlp(width, *spec.hidden, outputs=dim, he=False)  # the biases spread its bends
        with torch.no_grad():  # as large as the layer's usual start, it would drown the tables' small vectors
            for weight in self.layers[-1].parameters():
                weight.mul_(0.1)

    def forward(self, numbers: Tensor) -> Tensor:
        return self.layers(numbers)[:, None]


NUMBER_EMBEDDINGS: dict[str, type[AutoDis | MlpEmbedding]] = {"autodis": AutoDis, "mlp": MlpEmbedding}
