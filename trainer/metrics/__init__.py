"""Scores from logits, and in the modules here their metrics."""

import numpy as np
import pyarrow as pa


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def with_scores(rows: pa.Table, logits: np.ndarray) -> pa.Table:
    """Adds the column `score`. One of that name among the rows becomes `input_score`."""
    renamed = rows.rename_columns([f"input_{name}" if name == "score" else name for name in rows.column_names])
    return renamed.append_column("score", pa.array(probabilities(logits)))
