"""A baseline of the `deepfm` stage: trains DeepFM from CSV files with FuxiCTR, and prints the holdout's AUC.

    python -m benchmarks.speed.with_fuxictr EVENTS FOLDER DEVICE

The rows go through FuxiCTR's npz format. Its parquet path would start Ray, which listens and reports beyond this
machine.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from fuxictr.preprocess import FeatureProcessor
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr.pytorch.layers import FactorizationMachine, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel

from benchmarks.speed.workload import (
    BATCH_SIZE,
    EMBEDDING_DIM,
    HOLDOUT_DAY,
    ID_COLUMNS,
    MIN_COUNT,
    NUMBER_COLUMNS,
    TOP_MLP,
    TRAIN_DAY,
)


class FuxiDeepFM(BaseModel):
    """DeepFM from FuxiCTR's layers, as its wheel has no models."""

    def __init__(self, features: Any, **settings: Any) -> None:
        super().__init__(features, verbose=0, metrics=["AUC"], **settings)
        self.vectors, self.pairs = FeatureEmbedding(features, EMBEDDING_DIM), FactorizationMachine(features)
        self.deep = MLP_Block(features.num_fields * EMBEDDING_DIM, list(TOP_MLP), output_dim=1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self.model_to_device()

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        """Returns the click probabilities [rows, 1] as `y_pred`. The batch has a tensor [rows] for each feature."""
        inputs = self.get_inputs(batch)
        vectors = self.vectors(inputs)
        return {"y_pred": (self.pairs(inputs, vectors) + self.deep(vectors.flatten(1))).sigmoid()}


def main(events: str, folder: str, device: str) -> None:
    """Fits the vocabularies on the first day, encodes both days into `folder`, and trains for one pass."""
    torch.manual_seed(0)
    columns = [
        {"name": NUMBER_COLUMNS, "active": True, "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"},
        {"name": list(ID_COLUMNS), "active": True, "dtype": "str", "type": "categorical"},
    ]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "bench", folder)
    for day in (TRAIN_DAY, HOLDOUT_DAY):
        raw = pl.scan_csv(Path(events, day, "*.csv"), schema_overrides=dict.fromkeys(ID_COLUMNS, pl.String))
        rows = processor.preprocess(raw.with_columns(pl.col(NUMBER_COLUMNS).log1p())).collect()
        if day == TRAIN_DAY:
            processor.fit(rows.lazy(), min_categr_count=MIN_COUNT)
        encoded = {
            name: processor.transform({name: rows.drop_in_place(name).to_numpy()})[name] for name in rows.columns
        }
        np.savez(Path(folder, day), **encoded)
        del encoded
    files = (f"{folder}/{day}.npz" for day in (TRAIN_DAY, HOLDOUT_DAY))
    batches, holdout = RankDataLoader(processor.feature_map, "train", *files, batch_size=BATCH_SIZE, shuffle=False)
    model = FuxiDeepFM(processor.feature_map, model_root=folder, gpu=0 if device == "cuda" else -1)
    model.fit(batches, validation_data=holdout)
    print(json.dumps({"auc": model._best_metric}))


if __name__ == "__main__":
    main(*sys.argv[1:])
