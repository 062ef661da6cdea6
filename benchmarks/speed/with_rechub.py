"""A baseline of the `deepfm` stage: trains DeepFM from CSV files with torch-rechub, and prints the holdout's AUC.

python -m benchmarks.speed.with_rechub EVENTS FOLDER DEVICE
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer
from torch_rechub.utils.data import TorchDataset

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


def read_day(day: Path) -> pd.DataFrame:
    """Reads all CSV files of a day's folder with pandas."""
    dtypes = dict.fromkeys(ID_COLUMNS, "string[pyarrow]") | dict.fromkeys([*NUMBER_COLUMNS, "label"], "float32")
    return pd.concat([pd.read_csv(file, dtype=dtypes) for file in sorted(day.iterdir())], ignore_index=True)


def data_loader(rows: pd.DataFrame, vocabularies: dict[str, pd.Index]) -> DataLoader[object]:
    """Encodes the rows, with 0 for an unknown id, and returns a loader that fetches whole batches in order.

    The library's `DataGenerator` fetches each row by itself, which is far slower.
    """
    columns = {name: np.log1p(rows[name].to_numpy()) for name in NUMBER_COLUMNS}
    for name, vocabulary in vocabularies.items():
        codes, distinct = rows.pop(name).factorize()
        columns[name] = (vocabulary.get_indexer(distinct) + 1).astype(np.int32)[codes]
    order = map(np.array, BatchSampler(SequentialSampler(range(len(rows))), BATCH_SIZE, drop_last=False))
    return DataLoader(TorchDataset(columns, rows["label"].to_numpy()), batch_size=None, sampler=list(order))


def main(events: str, folder: str, device: str) -> None:
    """Makes the vocabularies from the first day, and trains on it for one pass."""
    torch.manual_seed(0)
    rows = read_day(Path(events, TRAIN_DAY))
    vocabularies = {
        name: rows[name].value_counts().loc[lambda counts: counts >= MIN_COUNT].index for name in ID_COLUMNS
    }
    sparse = [SparseFeature(name, len(vocabulary) + 1, EMBEDDING_DIM) for name, vocabulary in vocabularies.items()]
    model = DeepFM([*sparse, *map(DenseFeature, NUMBER_COLUMNS)], sparse, {"dims": list(TOP_MLP)})
    trainer = CTRTrainer(model, optimizer_params={"lr": 1e-3}, n_epoch=1, device=device, model_path=folder)
    trainer.fit(data_loader(rows, vocabularies))
    holdout = data_loader(read_day(Path(events, HOLDOUT_DAY)), vocabularies)
    print(json.dumps({"auc": trainer.evaluate(trainer.model, holdout)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
