"""Embeddings of numeric features."""

import torch

from trainer.config.sections.model import NumberEmbedding
from trainer.models.layers.number_embeddings import AutoDis


def test_autodis_equals_its_formula():
    layer = AutoDis(NumberEmbedding(type="autodis", temperature=0.5, skip=0.3), 2, 4)
    numbers = torch.randn(3, 2)
    for row, vectors in zip(numbers, layer(numbers), strict=True):
        for index, number in enumerate(row):
            # `first` and `second` are the weights of the two layers that score the buckets' embeddings.
            projected = layer.first[index] * number
            hidden = torch.maximum(projected, 0.01 * projected)  # a leaky ReLU
            weights = ((layer.second[index].T @ hidden + 0.3 * hidden) / 0.5).exp()
            torch.testing.assert_close(vectors[index], weights @ layer.buckets[index] / weights.sum())
