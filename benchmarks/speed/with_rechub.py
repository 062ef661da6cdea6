"""DeepFM from CSV files with pandas and torch-rechub: `python -m … EVENTS FOLDER DEVICE` prints the holdout's AUC."""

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

from benchmarks.speed.columns import BATCH, DAY, DIM, IDS, MIN_COUNT, NEXT_DAY, NUMBERS, TOP


def read(day: Path) -> pd.DataFrame:
    kinds = dict.fromkeys(IDS, "string[pyarrow]") | dict.fromkeys([*NUMBERS, "label"], "float32")
    return pd.concat([pd.read_csv(file, dtype=kinds) for file in sorted(day.iterdir())], ignore_index=True)


def batches(rows: pd.DataFrame, vocabularies: dict[str, pd.Index]) -> DataLoader[object]:
    """Whole batches at a time. The library's `DataGenerator` fetches each row by itself, which is far slower."""
    columns = {name: np.log1p(rows[name].to_numpy()) for name in NUMBERS}
    for name, known in vocabularies.items():
        codes, distinct = rows.pop(name).factorize()
        columns[name] = (known.get_indexer(distinct) + 1).astype(np.int32)[codes]
    order = map(np.array, BatchSampler(SequentialSampler(range(len(rows))), BATCH, drop_last=False))
    return DataLoader(TorchDataset(columns, rows["label"].to_numpy()), batch_size=None, sampler=list(order))


def main(events: str, folder: str, device: str) -> None:
    torch.manual_seed(0)
    rows = read(Path(events, DAY))
    vocabularies = {name: rows[name].value_counts().loc[lambda counts: counts >= MIN_COUNT].index for name in IDS}
    sparse = [SparseFeature(name, len(known) + 1, DIM) for name, known in vocabularies.items()]
    model = DeepFM([*sparse, *map(DenseFeature, NUMBERS)], sparse, {"dims": list(TOP)})
    trainer = CTRTrainer(model, optimizer_params={"lr": 1e-3}, n_epoch=1, device=device, model_path=folder)
    trainer.fit(batches(rows, vocabularies))
    print(json.dumps({"auc": trainer.evaluate(trainer.model, batches(read(Path(events, NEXT_DAY)), vocabularies))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
