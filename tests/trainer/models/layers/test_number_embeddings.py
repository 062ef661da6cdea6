"""Embeddings of numeric features."""

import torch

from trainer.config.sections.model import NumberEmbedding
from trainer.models.layers.number_embeddings import AutoDis


def test_autodis_equals_its_formula():
    layer = AutoDis(NumberEmbedding(type="autodis", temperature=0.5, skip=0.3), 2, 4)
    numbers = torch.randn(3, 2)
    for row, vectors in zip(numbers, layer(numbers), strict=True):
        for index, number in enumerate(row):
            hidden = torch.maximum(layer.first[index] * number, 0.01 * layer.first[index] * number)
            weights = ((layer.second[index].T @ hidden + 0.3 * hidden) / 0.5).exp()
            torch.testing.assert_close(vectors[index], weights @ layer.buckets[index] / weights.sum())
