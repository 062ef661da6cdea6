"""Scores from logits, and in the modules here their metrics."""

import numpy as np


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
