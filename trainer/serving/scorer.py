"""An exported model, opened for scoring."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from features.io.locations import Location
from features.io.records import extract_fields, group_into_columns
from features.io.user_tables import as_table
from features.runtime.errors import BadValues
from features.store.manifest import Manifest
from features.store.store import Store
from trainer.batch.columns import required_columns
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.input_layout import InputLayout
from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.serving.deltas import Delta, DeltaFile, DeltaRecord
from trainer.serving.dense import build_dense_module, dense_with_weights, load_dense, weight_bytes
from trainer.serving.devices import Devices
from trainer.serving.id_counts import IdCounts
from trainer.serving.inputs import Columns, Inputs, MissingColumn
from trainer.serving.items import ranks_only
from trainer.serving.outputs import computed, outputs_of
from trainer.serving.placement import place
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export, LocationFolder, StateRecord
from trainer.serving.tables import ChangingTables, WholeTables


class Scorer:
    """Scores raw rows, with the feature code and the maps that training used.

    The script in every export calls `Scorer(folder).predict`, and may do so with a later release's class.
    """

    def __init__(self, source: Path | Export, devices: Devices | None = None) -> None:
        self.export = export = source if isinstance(source, Export) else Export(LocationFolder(Location.of(source)))
        self.record, self.features, self.tasks = export.record, export.features, export.tasks
        self.layout = InputLayout(self.features)
        self._load_weights(devices)
        self.ids = IdCounts(self.features)
        self._logs: tuple[object, StoredEventLogs] | None = None

    @cached_property
    def state(self) -> StateRecord | None:
        return self.export.newest_state()

    @cached_property
    def inputs(self) -> Inputs:
        """Read when first needed. The gate and the stream score stored rows, so a damaged state stops neither."""
        return Inputs(self.export, self.state)

    def for_raw_rows(self) -> Self:
        """Reads the side tables and the state now, before a later refresh can remove their files."""
        _ = self.inputs
        return self

    def _load_weights(self, devices: Devices | None) -> None:
        export, module = self.export, build_dense_module(self.export)
        form, self.device = RowFormat(self.record.precision, module.table_dim), torch.device("cpu")
        self.placement = devices and place(self.features, form, weight_bytes(module), devices.memories)
        self.tables: ChangingTables
        if devices and self.placement:
            from trainer.serving.sharded import ShardedTables  # the one part of scoring that needs torchrec

            self.tables = ShardedTables(export, form, self.placement, devices.names)
            self.device = devices.names[self.placement.dense_device]
        else:
            self.tables = WholeTables(export, form)
        self.maps = self.tables.maps
        self.module, (self.dense, self.warning) = module, load_dense(export, module, self.device)
        self.delta: tuple[DeltaFile, DeltaRecord] | None = None
        """The last that was applied."""

    def reloaded(self, devices: Devices | None) -> Self:
        """With the export's own weights, read anew, and so without any delta. It shares this one's state."""
        other = copy.copy(self)
        other._load_weights(devices)
        return other

    def with_state(self, state: StateRecord) -> Self:
        """It shares this one's tables."""
        other = copy.copy(self)
        other.state, other.inputs = state, Inputs(self.export, state)
        return other

    def with_deltas(self, files: Sequence[DeltaFile]) -> tuple[Self, Callable[[], None]]:
        """It shares this one's tables. Calling the function changes those, and from then on only the new one is right.

        A dense program has the old weights in it, so the plain module runs.
        """
        form, other = RowFormat(self.record.precision, self.module.table_dim), copy.copy(self)
        deltas = [Delta.read(self.export, file, form) for file in files]
        other.module, other.delta = build_dense_module(self.export), (files[-1], deltas[-1].record)
        other.dense = dense_with_weights(other.module, deltas[-1].dense, self.device)

        def switch() -> None:
            for table, rows in (each for delta in deltas for each in delta.tables.items()):
                self.tables.put(table, rows)

        return other, switch

    def predict(self, rows: Any) -> pa.Table:
        """A table with each raw row's `score`, and with several tasks its `score_<task>` for each.

        `rows` is a pyarrow table, a pandas frame, a dict of columns or a list of dicts.
        """
        if not (isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows)):
            return self.score_columns(self.examples(as_table(rows)))
        try:
            outputs = self.of_records(extract_fields(rows, self.inputs.wanted), len(rows), {}, self.inputs.optional)
        except MissingColumn as missing:
            raise missing.among(map(str, rows[0])) from None
        return self.tasks.score_columns(outputs)

    def of_records(
        self, fields: Mapping[str, list[Any]], rows: int, context: Columns, optional: Collection[str]
    ) -> np.ndarray:
        """The outputs for their fields. A row that lacks one of the `optional` ones is taken not to have the column."""
        outputs = np.empty((rows, self.tasks.width), np.float32)
        for members, columns in group_into_columns(fields, rows, optional) if rows else ():
            try:
                stored = self.inputs.stored(columns, len(members), context)
                outputs[members] = self.outputs(
                    FeatureBatch.from_columns(stored, self.features, self.maps, len(members))
                )
            except BadValues as error:
                raise error.among(members, rows) from None
        return outputs

    def examples(self, raw: pa.Table, decimal: str | None = None) -> FeatureBatch:
        stored = self.inputs.stored(self.inputs.columns_of(raw), len(raw), {}, decimal=decimal)
        return FeatureBatch.from_columns(stored, self.features, self.maps, len(raw))

    def recommend(self, rows: Any, k: int = 10, **options: Any) -> pa.Table:
        """Only a `Recommender` can."""
        raise ranks_only(self.export)

    def computed(self, examples: FeatureBatch, function: Callable[..., Tensor]) -> Tensor:
        return computed(examples, self.module, self.tables, function, self.device)

    def stored_columns(self) -> list[str]:
        """Those of a partition that `predict_stored` reads."""
        return required_columns(self.features, self.maps)

    def logs(self, store: Store, day: Manifest) -> StoredEventLogs:
        """The events of its timelines that a day's rows see. They are kept for the day's next file."""
        wanted = str(store.root), day.day, day.number
        if not (self._logs and self._logs[0] == wanted):
            self._logs = None  # its memory is needed
            self._logs = wanted, StoredEventLogs(store, {day.day: day}, self.features, [day.day])
        return self._logs[1]

    def predict_stored(self, rows: pa.Table, logs: StoredEventLogs | None = None) -> pa.Table:
        """For rows of the store, whose features Spark has computed."""
        return self.score_columns(
            FeatureBatch.from_columns(logs.feature_columns(rows) if logs else rows, self.features, self.maps, len(rows))
        )

    def score_columns(self, examples: FeatureBatch) -> pa.Table:
        return self.tasks.score_columns(self.outputs(examples))

    def outputs(self, examples: FeatureBatch) -> np.ndarray:
        """[rows, the outputs of all tasks]"""
        self.ids.add(examples)
        if not len(examples):
            return np.empty((0, self.tasks.width), np.float32)
        return outputs_of(examples, self.module, self.tables, self.dense, self.device)
