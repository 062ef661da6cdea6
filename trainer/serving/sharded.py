"""Embedding tables spread over devices, on torchrec's quantized modules.

Ids are routed here, not by torchrec's sharder, which needs the whole model first and gets mean pooling wrong. Every
mean is a weighted sum by now, so the shards' sums simply add up.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import fbgemm_gpu
import numpy as np
import torch
from torch import Tensor
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.quant import embedding_modules as quantized

from features.columns.ragged import lengths_to_offsets
from features.runtime.errors import RecmillError
from features.zch.layout import PROBES, Layout, home_slots
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps
from trainer.serving.deltas import DeltaRows
from trainer.serving.placement import Placement
from trainer.serving.precision import RowFormat
from trainer.serving.stored import Export
from trainer.serving.tables import summed

NO_IDS = np.empty(0, np.int64)


class Shard:
    """One device's buckets of every table: their vectors and their part of the map.

    A table with a sequence feature gives a vector for each id. The others are pooled where they lie.
    """

    def __init__(self, export: Export, form: RowFormat, spans: Mapping[str, range], device: torch.device) -> None:
        self.device, self.dim, self.spans = device, form.dim, {name: own for name, own in spans.items() if own}
        features, self.keys = export.features, dict[str, Tensor]()
        stepped = [table for table in self.spans if has_steps(export, table)]
        pooled = [table for table in self.spans if table not in stepped]
        self.stepped_tables, self.pooled_features = stepped, [name for own in pooled for name in features.tables[own]]

        def config(kind: type, table: str, names: list[str]) -> EmbeddingConfig:
            # Numbered, as a table may be named like an attribute of a module: `type`, `items`.
            number, precision = list(spans).index(table), DataType[form.precision.upper()]
            return kind(len(spans[table]), form.padded_dim, f"t{number}", precision, names)

        self.bags = self.sequences = None
        if pooled:
            configs = [config(EmbeddingBagConfig, table, features.tables[table]) for table in pooled]
            self.bags = quantized.EmbeddingBagCollection(configs, True, device, register_tbes=True)
        if stepped:
            configs = [config(EmbeddingConfig, table, [table]) for table in stepped]
            self.sequences = quantized.EmbeddingCollection(configs, device, register_tbes=True)
        self.weights: dict[str, Tensor] = {}
        for module, tables in ((self.bags, pooled), (self.sequences, stepped)):
            weights = module.tbes[0].split_embedding_weights(split_scale_shifts=False) if module else []
            for table, (weight, _) in zip(tables, weights, strict=True):
                self._load(export, table, weight)

    def _load(self, export: Export, table: str, weight: Tensor) -> None:
        span, self.weights[table] = self.spans[table], weight
        if table in export.features.zch_tables():
            self.keys[table] = torch.empty(len(span), dtype=torch.int64, device=self.device)
        for first, rows, keys in export.rows(table, span.start, span.stop):
            own = slice(first - span.start, first - span.start + len(rows))
            weight[own, : rows.shape[1]] = torch.from_numpy(rows)
            if keys is not None:
                self.keys[table][own] = torch.from_numpy(keys)

    def put(self, table: str, rows: np.ndarray, content: np.ndarray, keys: np.ndarray | None) -> None:
        own = torch.from_numpy(rows - self.spans[table].start).to(self.device)
        self.weights[table][own, : content.shape[1]] = torch.from_numpy(content).to(self.device)
        if keys is not None:
            self.keys[table][own] = torch.from_numpy(keys).to(self.device)

    def rows(self, table: str, layout: Layout, keys: np.ndarray) -> np.ndarray:
        """For keys of its own buckets, their rows of the whole table."""
        first = self.spans[table].start // layout.bucket_rows
        if self.device.type == "cpu":
            return layout.lookup(self.keys[table].numpy(), keys, first)
        return probed(layout, self.keys[table], keys, first)

    def pooled(self, bags: Mapping[str, Bags], tables: Mapping[str, str], stride: int) -> Tensor:
        """Sums over the ids that it holds: [stride, pooled features, dim]."""
        assert self.bags
        ids, weights = [NO_IDS], [np.empty(0, np.float32)]
        lengths = np.zeros((len(self.pooled_features), stride), np.int64)
        for number, name in enumerate(self.pooled_features):
            if (own := bags.get(name)) is not None:
                span = self.spans[tables[name]]
                held = (own.ids >= span.start) & (own.ids < span.stop)
                ids.append(own.ids[held] - span.start)
                weights.append(np.ones(len(ids[-1]), np.float32) if own.weights is None else own.weights[held])
                lengths[number, : len(own)] = np.diff(lengths_to_offsets(held)[own.offsets])
        batch = self._jagged(self.pooled_features, np.concatenate(ids), lengths.ravel(), np.concatenate(weights))
        return self.bags(batch).values().view(stride, len(self.pooled_features), -1)[:, :, : self.dim]

    def vectors(self, table: str, rows: np.ndarray) -> Tensor:
        assert self.sequences
        lengths = np.array([len(rows) * (other == table) for other in self.stepped_tables])
        batch = self._jagged(self.stepped_tables, rows - self.spans[table].start, lengths)
        return self.sequences(batch)[table].values()[:, : self.dim]

    def _jagged(
        self, keys: list[str], ids: np.ndarray, lengths: np.ndarray, weights: np.ndarray | None = None
    ) -> KeyedJaggedTensor:
        scales = None if weights is None else torch.from_numpy(weights)
        return KeyedJaggedTensor(keys, torch.from_numpy(ids), scales, torch.from_numpy(lengths)).to(self.device)


class ShardedTables:
    """Sums and vectors are gathered on the dense part's device."""

    def __init__(self, export: Export, form: RowFormat, placement: Placement, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices) and getattr(fbgemm_gpu, "__variant__", "") == "cpu":
            raise RecmillError("fbgemm is the CPU build. Install recmill's `cuda` extra, or give --devices cpu,cpu,…")
        features, self.dim, self.device = export.features, form.dim, devices[placement.dense_device]
        self.edges = {table: np.array(own.edges) for table, own in placement.tables.items()}
        self.tables = {name: table for table, names in features.tables.items() for name in names}
        self.stepped = {name for name, table in self.tables.items() if has_steps(export, table)}
        self.shards = [
            Shard(export, form, {table: own.span(number) for table, own in placement.tables.items()}, device)
            for number, device in enumerate(devices)
        ]
        zch = features.zch_tables()
        self.maps: KeyMaps = {table: partial(self._rows, table, spec.layout) for table, spec in zch.items()}

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        stride = max((len(own) for name, own in bags.items() if name not in self.stepped), default=0)
        places = {name: number for number, name in enumerate(bags)}
        # All shards are asked before any is waited for.
        parts = [(shard, shard.pooled(bags, self.tables, stride)) for shard in self.shards if shard.bags and stride]
        sums = torch.zeros(stride, len(bags) + 1, self.dim, device=self.device)
        for shard, part in parts:
            columns = torch.tensor([places.get(name, len(bags)) for name in shard.pooled_features], device=self.device)
            sums.index_add_(1, columns, part.to(self.device))
        return torch.cat(
            [
                summed(self.steps(name, own), np.arange(len(own.ids)), [own])
                if name in self.stepped
                else sums[: len(own), places[name]]
                for name, own in bags.items()
            ]
        )

    def steps(self, name: str, bags: Bags) -> Tensor:
        table, vectors = self.tables[name], torch.empty(len(bags.ids), self.dim, device=self.device)
        for shard, own in self._routed(table, bags.ids):
            vectors[torch.from_numpy(own)] = shard.vectors(table, bags.ids[own]).to(self.device)
        return vectors

    def put(self, table: str, rows: DeltaRows) -> None:
        for shard, own in self._routed(table, rows.places):
            shard.put(table, rows.places[own], rows.content[own], None if rows.keys is None else rows.keys[own])

    def _rows(self, table: str, layout: Layout, keys: np.ndarray) -> np.ndarray:
        rows = layout.unknown_rows(keys)  # any row of a key's bucket tells its shard
        for shard, own in self._routed(table, rows):
            rows[own] = shard.rows(table, layout, keys[own])
        return rows

    def _routed(self, table: str, rows: np.ndarray) -> list[tuple[Shard, np.ndarray]]:
        """Each shard that has any of the rows, with their places. An empty shard's edges coincide, so it has none."""
        owners = np.searchsorted(self.edges[table], rows, "right") - 1
        return [(self.shards[number], np.flatnonzero(owners == number)) for number in np.unique(owners)]


def has_steps(export: Export, table: str) -> bool:
    return any(export.features.features[name].is_sequence for name in export.features.tables[table])


def probed(layout: Layout, owners: Tensor, keys: np.ndarray, first_bucket: int) -> np.ndarray:
    """`Layout.lookup` for a map on any device: all of a key's probes at once."""
    device, height, found = owners.device, layout.bucket_rows, [NO_IDS]
    for start in range(0, len(keys), 2**16):
        own = keys[start : start + 2**16]
        wanted, home = (torch.tensor(each, device=device)[:, None] for each in (own, home_slots(own, height)))
        base = (wanted % layout.buckets - first_bucket) * height
        places = base + (home + torch.arange(min(PROBES, height), device=device)) % height
        # The unknown row is its bucket's last, so any match is less.
        rows = torch.where(owners[places] == wanted, places, base + height - 1).amin(1)
        found.append(rows.cpu().numpy() + first_bucket * height)
    return np.concatenate(found)
