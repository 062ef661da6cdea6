"""An exported model, opened for scoring."""

from collections.abc import Collection, Iterable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

from features.errors import RecmillError
from features.evaluation import Evaluation
from features.feature_set import FeatureSet
from features.joins import SideTable, columns_to_bring
from features.locations import Location
from features.reading import match_column, pick_columns
from features.reading.chunk import with_parents
from features.store.manifest import Versioned
from features.tables import as_table
from trainer.examples import Bags, Examples
from trainer.metrics import probabilities
from trainer.models.base import build_model
from trainer.segments import Segment, Trained
from trainer.serving.past import Clock, PastState

RECORD = "recmill.json"
BATCH = 8192


class ExportRecord(Versioned):
    feature_set: dict[str, Any]
    label: str
    inputs: dict[str, Any]
    """The definitions of features and labels as manifests have them, to tell which days it can be judged on."""
    model: str
    options: dict[str, Any]
    null_values: dict[str, list[str]]
    """By column, as a side table has its own."""
    decimals: dict[str, str]
    side_keys: list[list[str]]
    clock: Clock
    trained: dict[date, Trained]
    holdout: list[Segment]


class Scorer:
    """Scores raw rows, with the feature code and the maps that training used."""

    def __init__(self, folder: Path) -> None:
        self.record = record = ExportRecord.read(Location.of(folder / RECORD))
        self.features = FeatureSet.parse(record.feature_set)
        self._model = build_model(record.model, record.options, self.features).eval()
        self._model.load_state_dict(load_file(folder / "dense.safetensors"))
        tables = {name: load_file(folder / f"table-{name}.safetensors") for name in self.features.tables}
        self._weights = {name: table["weight"] for name, table in tables.items()}
        self.maps = {name: table["keys"].numpy() for name, table in tables.items() if "keys" in table}
        self._sides = [
            SideTable(key, pq.read_table(folder / f"side-{n}.parquet")) for n, key in enumerate(record.side_keys)
        ]
        self._past = PastState(
            record.clock, {name: pq.read_table(folder / f"past-{name}.parquet") for name in self.features.past}
        )

    def predict(self, rows: Any) -> pa.Table:
        """A table whose column `score` has the probability for each raw row.

        `rows` is a pyarrow table, a pandas frame, a dict of columns or a list of dicts.
        """
        return pa.table({"score": probabilities(self.logits(self.examples(as_table(rows))))})

    def needs(self, present: Collection[str] = ()) -> list[str]:
        """The columns that rows must have. Side tables and point-in-time values travel with the model, but rows may
        bring their own: those `present`."""
        return columns_to_bring(self.features.scoring_inputs(self.features.past.keys() & present), self._sides, present)

    def examples(self, raw: pa.Table, decimal: str | None = None) -> Examples:
        features, available = self.features, with_parents(raw.schema).names

        def brought(names: Iterable[str | None]) -> list[str]:
            return [name for name in names if name and match_column(name, available)]

        # If a feature reads a column that has a point-in-time feature's name, that column is not the latter's value.
        own_values = brought(name for name in features.past if name not in features.inputs())
        needed = self.needs([*own_values, *brought(name for side in self._sides for name in side.columns)])
        time = brought([self.record.clock.column]) if features.past else []
        users = dict.fromkeys([*needed, *own_values, *time], "a join")
        users |= {name: user for name, user in features.scoring_inputs().items() if name in users}
        raw = pick_columns(raw, users, self.record.null_values)
        decimals = self.record.decimals | dict.fromkeys(raw.column_names, decimal)
        for side in self._sides:
            raw = side.attach(raw)

        def look_back(evaluation: Evaluation, name: str) -> pa.Array:
            return evaluation.raw[name] if name in own_values else self._past(evaluation, name)

        return Examples.of(Evaluation(self.features, raw, look_back, decimals).stored(), self.features, self.maps)

    @torch.inference_mode()
    def logits(self, examples: Examples) -> np.ndarray:
        found = [torch.empty(0)]
        for start in range(0, len(examples), BATCH):
            batch = examples[start : start + BATCH]
            pooled = [_pooled(bags, self._weights[self.features.table_of(name)]) for name, bags in batch.bags.items()]
            found.append(self._model(torch.stack(pooled, 1), torch.from_numpy(batch.dense)))
        logits = torch.cat(found).numpy()
        if np.isnan(logits).any():
            raise RecmillError(
                f"row {np.isnan(logits).argmax() + 1} has no score: its numbers are too large for the model."
            )
        return logits


def _pooled(bags: Bags, table: torch.Tensor) -> torch.Tensor:
    weights = None if bags.weights is None else torch.tensor(bags.weights)
    return torch.nn.functional.embedding_bag(
        torch.tensor(bags.ids), table, torch.tensor(bags.offsets[:-1]), mode="sum", per_sample_weights=weights
    )
