"""An exported model, opened for scoring."""

import copy
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from features.errors import BadValues
from features.locations import Location
from features.records import fields_of, in_groups
from features.tables import as_table
from trainer.examples import Examples, columns_for
from trainer.metrics import probabilities
from trainer.serving.dense import Dense, load_dense, module_of, weight_bytes
from trainer.serving.devices import Devices
from trainer.serving.id_counts import IdCounts
from trainer.serving.inputs import Columns, Inputs, MissingColumn
from trainer.serving.placement import place
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export, Folder, StateRecord
from trainer.serving.tables import Tables, WholeTables

BATCH = 8192


class Scorer:
    """Scores raw rows, with the feature code and the maps that training used.

    The script in every export calls `Scorer(folder).predict`, and may do so with a later release's class.
    """

    def __init__(self, source: Path | Export, devices: Devices | None = None) -> None:
        self.export = export = source if isinstance(source, Export) else Export(Folder(Location.of(source)))
        self.record, self.features, module = export.record, export.features, module_of(export)
        form, self.device = RowFormat(self.record.precision, module.table_dim), torch.device("cpu")
        self.placement = devices and place(self.features, form, weight_bytes(module), devices.memories)
        self.tables: Tables
        if devices and self.placement:
            from trainer.serving.sharded import ShardedTables  # the one part of scoring that needs torchrec

            self.tables = ShardedTables(export, form, self.placement, devices.names)
            self.device = devices.names[self.placement.dense_device]
        else:
            self.tables = WholeTables(export, form)
        self.maps = self.tables.maps
        self.dense, self.warning = load_dense(export, module, self.device)
        self.state, self.ids = export.newest_state(), IdCounts(self.features)
        self.inputs = Inputs(export, self.state)

    def with_state(self, state: StateRecord) -> "Scorer":
        """It shares this one's tables."""
        other = copy.copy(self)
        other.state, other.inputs = state, Inputs(self.export, state)
        return other

    def predict(self, rows: Any) -> pa.Table:
        """A table whose column `score` has the probability for each raw row.

        `rows` is a pyarrow table, a pandas frame, a dict of columns or a list of dicts.
        """
        if not (isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows)):
            return pa.table({"score": probabilities(self.logits(self.examples(as_table(rows))))})
        try:
            return pa.table(
                {"score": self.scores(fields_of(rows, self.inputs.wanted), len(rows), {}, self.inputs.optional)}
            )
        except MissingColumn as missing:
            raise missing.among(map(str, rows[0])) from None

    def scores(
        self, fields: Mapping[str, list[Any]], rows: int, context: Columns, optional: Collection[str]
    ) -> np.ndarray:
        """From the fields of records. A row that lacks one of the `optional` fields is taken not to have the column."""
        logits = np.empty(rows, np.float32)
        for members, columns in in_groups(fields, rows, optional) if rows else ():
            try:
                stored = self.inputs.stored(columns, len(members), context)
                logits[members] = self.logits(Examples.of(stored, self.features, self.maps, len(members)))
            except BadValues as error:
                raise error.among(members, rows) from None
        return probabilities(logits)

    def examples(self, raw: pa.Table, decimal: str | None = None) -> Examples:
        stored = self.inputs.stored(self.inputs.columns_of(raw), len(raw), {}, decimal=decimal)
        return Examples.of(stored, self.features, self.maps, len(raw))

    def stored_columns(self) -> list[str]:
        """Those of a partition that `predict_stored` reads."""
        return columns_for(self.features, self.maps)

    def predict_stored(self, rows: pa.Table) -> np.ndarray:
        """For rows of the store, whose features Spark has computed."""
        return probabilities(self.logits(Examples.of(rows, self.features, self.maps)))

    def logits(self, examples: Examples) -> np.ndarray:
        self.ids.add(examples)
        return logits_of(examples, self.tables, self.dense, self.device)


@torch.inference_mode()
def logits_of(examples: Examples, tables: Tables, dense: Dense, device: torch.device) -> np.ndarray:
    found = [np.empty(0, np.float32)]
    for start in range(0, len(examples), BATCH):
        batch = examples[start : start + BATCH] if len(examples) > BATCH else examples
        places = _places(len(batch), *(len(bags) > 1 for bags in batch.bags.values())).to(device)
        embeddings = tables.pooled(batch.bags).index_select(0, places).view(len(batch), len(batch.bags), -1)
        found.append(dense(embeddings, torch.from_numpy(batch.dense).to(device)).cpu().numpy())
    logits = np.concatenate(found)
    if (unscored := np.isnan(logits)).any():
        fix = "Their numbers are too large for the model."
        raise BadValues("the model", "rows have no score", np.flatnonzero(unscored), len(logits), None, fix)
    return logits


@lru_cache(16)
def _places(rows: int, *each_its_own: bool) -> torch.Tensor:
    """Where each row's sum for each feature lies among `Tables.pooled`, row after row."""
    counts = np.where(each_its_own, rows, 1)
    return torch.from_numpy(np.cumsum(counts) - counts + np.arange(rows)[:, None] * (counts > 1)).flatten()
