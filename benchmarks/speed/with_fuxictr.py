"""DeepFM from CSV files with FuxiCTR: `python -m … EVENTS FOLDER DEVICE` prints the holdout's AUC.

Its rows go through its npz format. Its parquet path would start Ray, which listens and reports beyond this machine.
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

from benchmarks.speed.columns import BATCH, DAY, DIM, IDS, MIN_COUNT, NEXT_DAY, NUMBERS, TOP


class DeepFM(BaseModel):
    """From the library's layers, as its wheel has no models."""

    def __init__(self, features: Any, **settings: Any) -> None:
        super().__init__(features, verbose=0, metrics=["AUC"], **settings)
        self.vectors, self.pairs = FeatureEmbedding(features, DIM), FactorizationMachine(features)
        self.deep = MLP_Block(features.num_fields * DIM, list(TOP), output_dim=1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self.model_to_device()

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        vectors = self.vectors(given := self.get_inputs(batch))
        return {"y_pred": (self.pairs(given, vectors) + self.deep(vectors.flatten(1))).sigmoid()}


def main(events: str, folder: str, device: str) -> None:
    torch.manual_seed(0)
    columns = [
        {"name": NUMBERS, "active": True, "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"},
        {"name": list(IDS), "active": True, "dtype": "str", "type": "categorical"},
    ]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "bench", folder)
    for day in (DAY, NEXT_DAY):
        raw = pl.scan_csv(Path(events, day, "*.csv"), schema_overrides=dict.fromkeys(IDS, pl.String))
        rows = processor.preprocess(raw.with_columns(pl.col(NUMBERS).log1p())).collect()
        if day == DAY:
            processor.fit(rows.lazy(), min_categr_count=MIN_COUNT)
        encoded = {
            name: processor.transform({name: rows.drop_in_place(name).to_numpy()})[name] for name in rows.columns
        }
        np.savez(Path(folder, day), **encoded)
        del encoded
    files = (f"{folder}/{day}.npz" for day in (DAY, NEXT_DAY))
    batches, held_out = RankDataLoader(processor.feature_map, "train", *files, batch_size=BATCH, shuffle=False)
    model = DeepFM(processor.feature_map, model_root=folder, gpu=0 if device == "cuda" else -1)
    model.fit(batches, validation_data=held_out)
    print(json.dumps({"auc": model._best_metric}))


if __name__ == "__main__":
    main(*sys.argv[1:])
