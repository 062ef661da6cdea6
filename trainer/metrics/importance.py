"""Permutation importance: how much AUC a model loses when one feature's values are dealt to other rows."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from features.quality.auc import auc
from trainer.batch.input_layout import InputLayout


@torch.inference_mode()
def permutation_importance(
    logits_of: Callable[[Tensor, Tensor], np.ndarray],
    layout: InputLayout,
    names: Iterable[str],
    inputs: tuple[Tensor, Tensor],
    labels: np.ndarray,
) -> dict[str, float]:
    """The most important first. Features that repeat each other share their importance, and each looks small."""

    def reached() -> float | None:
        parts = zip(*(own.split(layout.scoring_batch_size) for own in inputs), strict=True)
        return auc(labels, np.concatenate([logits_of(*part) for part in parts]))

    if (whole := reached()) is None:
        return {}
    order, losses = torch.from_numpy(np.random.default_rng(0).permutation(len(labels))), {}
    for name in names:
        true = [(values, own, values[:, own]) for values, own in zip(inputs, layout.feature_indices(name), strict=True)]
        for values, own, before in true:
            values[:, own] = before[order]
        losses[name] = whole - (reached() or 0)
        for values, own, before in true:
            values[:, own] = before
    return dict(sorted(losses.items(), key=lambda item: -item[1]))
