"""Permutation importance: how much AUC a model loses when one feature's values are dealt to other rows."""

import numpy as np
import torch
from torch import Tensor

from features.auc import auc
from features.feature_set import FeatureSet
from trainer.models.base import RankingModel, input_names


@torch.inference_mode()
def permutation_importance(
    model: RankingModel, features: FeatureSet, embeddings: Tensor, numbers: Tensor, labels: np.ndarray
) -> dict[str, float]:
    """The most important first. Features that repeat each other share their importance, and each looks small."""
    if (whole := auc(labels, model(embeddings, numbers).numpy())) is None:
        return {}
    order, (fields, columns), losses = (
        torch.from_numpy(np.random.default_rng(0).permutation(len(labels))),
        input_names(features),
        {},
    )
    for name in features.stored:
        values = embeddings if name in fields else numbers
        own = (
            [fields.index(name)]
            if name in fields
            else [n for n, each in enumerate(columns) if each.startswith(f"{name}[")]
        )
        true = values[:, own].clone()
        values[:, own] = true[order]
        losses[name] = whole - (auc(labels, model(embeddings, numbers).numpy()) or 0)
        values[:, own] = true
    return dict(sorted(losses.items(), key=lambda item: -item[1]))
