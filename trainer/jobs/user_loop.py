"""`recmill.read`: the trainer's reading, for a loop of the user's own."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from features.columns.days import Days
from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError, did_you_mean
from features.store.manifest import ROW_ID
from features.store.store import Store
from trainer.batch.tensor_batch import TensorBatch, pad_array, rank_slice, to_keyed_jagged
from trainer.checkpoint.stored_maps import StoredMaps
from trainer.config.pipeline import Pipeline
from trainer.config.sections.train import TrainSpec
from trainer.config.segments import Segment
from trainer.config.stored_columns import sample_weights
from trainer.data.holdout import filled_days
from trainer.data.plan import stretches
from trainer.data.rows import Rows, StoredRows
from trainer.embeddings.table import RowMap
from trainer.planning.plan import as_stored

SETTINGS = ("batch_size", "batch_cost", "shuffle", "shuffle_days", "epochs", "seed", "sample_weight")


class Batches(Iterator[TensorBatch]):
    """Nothing refers back to it, so the reader's threads end as soon as it is dropped."""

    def __init__(self, reading: "Reading") -> None:
        self.tables, self.dense, self._batches = reading.tables, reading.dense, reading.batches()

    def __next__(self) -> TensorBatch:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()


class Reading:
    def __init__(
        self,
        pipeline: Pipeline,
        days: Days,
        features: Sequence[str] | None,
        rank: int | None,
        world_size: int | None,
        position: int,
        settings: dict[str, Any],
    ) -> None:
        for name in settings.keys() - SETTINGS:
            raise RecmillError(f'read takes no "{name}". {did_you_mean(name, SETTINGS, "settings")}')
        own = TrainSpec.parse({name: getattr(pipeline.train, name) for name in SETTINGS} | settings)
        joined = dist.is_available() and dist.is_initialized()
        self._ranks = world_size or (dist.get_world_size() if joined else 1)
        self._rank = rank if rank is not None else dist.get_rank() if joined and world_size is None else 0
        if not 0 <= self._rank < self._ranks or position < 0 or (rank is None and (world_size or 1) > 1):
            raise RecmillError("Give a rank from 0 to world_size - 1, and a position of 0 or more.")

        store = Store(pipeline.data.store)
        manifests = store.manifests()
        chosen = [day for day in filled_days(manifests, days) if day in days]
        pipeline = replace(as_stored(pipeline, store, manifests, chosen, chosen[-1], [], for_model=False), train=own)
        data: FeatureSet = pipeline.data
        if features is not None:
            for name in set(features) - data.stored.keys():
                raise RecmillError(f'There is no feature "{name}". {did_you_mean(name, data.stored, "features")}')
            stubs = {
                n: f if n in features else f.model_copy(update={"stub_type": True}) for n, f in data.features.items()
            }
            data = FeatureSet(features=stubs, labels=data.labels, unused=data.unused)
        self.tables = {name: (data.table_heights()[name], names) for name, names in data.tables.items()}
        self.dense = {name: feature.width for name, feature in data.stored.items() if feature.width}
        self._label = pipeline.possible_tasks.main.label
        self._weight, self._settings = pipeline.weight_column, own
        self._rows, self._maps = StoredRows(store, manifests, data, self._label), StoredMaps(data, store, manifests)
        self._planned, self._position = stretches(list(map(Segment, chosen)), manifests, own), position

    def batches(self) -> Generator[TensorBatch, None, None]:
        start, used, day_before = 0, dict[str, RowMap](), None
        labels, position = list(self._rows.features.labels), self._position
        alone = [len(stretch.segments) for stretch in self._planned] == [1]  # so no row gets a new owner
        for stretch in self._planned:
            span, day = self._rows.span(stretch.segments), stretch.segments[-1].day
            for epoch in range(stretch.epochs):
                if position < start + span:
                    if not used and day_before and position <= start:  # the maps that the loop had when it stopped
                        used = self._maps.table_maps(day_before)
                    maps = {} if alone and self._maps.has_current_rows(day) else self._maps.table_maps(day)
                    new_rows = {name: _new_rows(used[name], own) for name, own in maps.items() if name in used}
                    used, looked_up = maps, self._maps.maps_to_look_up(stretch.segments, maps)
                    size, cost = self._settings.batch_size, self._settings.batch_cost
                    others = [ROW_ID, *labels, *filter(None, [self._weight])]
                    for rows in self._rows.batches(
                        stretch.segments, others, looked_up, size, cost, stretch.order, epoch, max(0, position - start)
                    ):
                        yield self._batch(rows, day, start + rows.position, new_rows)
                        new_rows = {}
                start, day_before = start + span, day

    def _batch(self, rows: Rows, day: date, position: int, new_rows: dict[str, torch.Tensor]) -> TensorBatch:
        own, size = rank_slice(len(rows), self._rank, self._ranks)
        packed, others = rows.packed.padded_slice(own, size), rows.others[own]

        def tensor(values: np.ndarray, filler: int = 0) -> torch.Tensor:
            return torch.from_numpy(pad_array(values, size, filler))

        labels = {name: tensor(others[name].to_numpy()) for name in self._rows.features.labels}
        known = ~labels[self._label].isnan()
        return TensorBatch(
            dense_features=torch.from_numpy(packed.numbers),
            sparse_features=to_keyed_jagged(packed),
            labels=labels[self._label].nan_to_num(),
            weights=tensor(sample_weights(rows.others, self._weight)[own]) * known,
            row_ids=tensor(others[ROW_ID].to_numpy(), -1),
            all_labels=labels,
            day=day,
            position=position,
            new_rows={name: own for name, own in new_rows.items() if len(own)},
        )


def _new_rows(old: RowMap, new: RowMap) -> torch.Tensor:
    return torch.from_numpy(np.flatnonzero((new.owners >= 0) & (new.owners != old.owners)))
