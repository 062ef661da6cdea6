"""Builds tiny models, and runs them a row at a time, for comparison with their formulas."""

import torch

from features.config.feature_set import FeatureSet
from trainer.config.sections.model import ModelSpec
from trainer.config.tasks import Tasks
from trainer.models.building import build_model

IDS = {name: {"type": "id", "num_buckets": 5} for name in "abc"}
FEATURES = IDS | {"x": {"type": "raw", "value_dim": 2}}
TASKS = ("click", "cart", "buy")


def tiny_model(model_type, features=FEATURES, tasks=("click",), **options):
    """Returns a float64 model with 4-wide embeddings. Its weights are perturbed, so that none is 0 or 1."""
    torch.manual_seed(0)
    spec = ModelSpec.parse({"type": model_type, "embedding_dim": 4} | options, under="model")
    model = build_model(spec, Tasks.binary(*tasks), FeatureSet.parse({"features": features})).double().eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10
    return model


def run_on_random_rows(model, number_count=2):
    """Runs the model on five random rows. Yields each row's embeddings [3, table_dim], numbers and outputs."""
    inputs = torch.randn(5, 3, model.table_dim).double(), torch.randn(5, number_count).double()
    return zip(*inputs, model(*inputs), strict=True)


def forward_row(layer, row):
    """The layer's output for a single row, which has no batch axis."""
    return layer(row[None])[0]
