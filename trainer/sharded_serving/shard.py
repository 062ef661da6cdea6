"""One device's rows of a served model's tables, in torchrec's quantized modules, with their part of the ZCH maps."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.quant import embedding_modules as quantized

from features.columns.ragged import lengths_to_offsets
from features.zch.layout import PROBES, Layout, home_slots
from trainer.batch.bags import Bags
from trainer.serving.stored.export import Export
from trainer.serving.stored.row_format import RowFormat

KEYS_PER_PROBE_BATCH = 2**16


class ServingShard:
    """Holds the rows `spans[table]` of each table. Its methods take and return row numbers of the whole table.

    A table with a sequence feature gives a vector for each id. The others are pooled on this device.
    """

    def __init__(self, export: Export, row_format: RowFormat, spans: Mapping[str, range], device: torch.device) -> None:
        features, self.device, self.dim = export.features, device, row_format.dim
        self.spans = {table: span for table, span in spans.items() if span}
        self.sequence_tables = [table for table in self.spans if has_sequence_feature(export, table)]
        pooled_tables = [table for table in self.spans if table not in self.sequence_tables]
        self.pooled_features = {name: table for table in pooled_tables for name in features.tables[table]}
        """The table of each feature that is pooled here."""

        def config(config_class: type, table: str, feature_names: list[str]) -> EmbeddingConfig:
            # Numbered, as a table may be named like an attribute of a module: `type`, `items`.
            number, precision = list(spans).index(table), DataType[row_format.precision.upper()]
            return config_class(len(spans[table]), row_format.padded_dim, f"t{number}", precision, feature_names)

        self.bag_module = self.sequence_module = None
        if pooled_tables:
            configs = [config(EmbeddingBagConfig, table, features.tables[table]) for table in pooled_tables]
            self.bag_module = quantized.EmbeddingBagCollection(configs, True, device, register_tbes=True)
        if self.sequence_tables:
            configs = [config(EmbeddingConfig, table, [table]) for table in self.sequence_tables]
            self.sequence_module = quantized.EmbeddingCollection(configs, device, register_tbes=True)
        self.weights: dict[str, Tensor] = {}
        self.keys: dict[str, Tensor] = {}
        """For each ZCH table, the key that owns each row."""
        for module, tables in ((self.bag_module, pooled_tables), (self.sequence_module, self.sequence_tables)):
            weights = module.tbes[0].split_embedding_weights(split_scale_shifts=False) if module else []
            for table, (weight, _) in zip(tables, weights, strict=True):
                self._load(export, table, weight)

    def _load(self, export: Export, table: str, weight: Tensor) -> None:
        span, self.weights[table] = self.spans[table], weight
        if table in export.features.zch_tables():
            self.keys[table] = torch.empty(len(span), dtype=torch.int64, device=self.device)
        for first_row, content, keys in export.rows(table, span.start, span.stop):
            local_rows = slice(first_row - span.start, first_row - span.start + len(content))
            weight[local_rows, : content.shape[1]] = torch.from_numpy(content)
            if keys is not None:
                self.keys[table][local_rows] = torch.from_numpy(keys)

    def write_rows(self, table: str, rows: np.ndarray, content: np.ndarray, keys: np.ndarray | None) -> None:
        """Overwrites rows with their stored bytes [rows, bytes] and, in a ZCH table, their keys."""
        local_rows = torch.from_numpy(rows - self.spans[table].start).to(self.device)
        self.weights[table][local_rows, : content.shape[1]] = torch.from_numpy(content).to(self.device)
        if keys is not None:
            self.keys[table][local_rows] = torch.from_numpy(keys).to(self.device)

    def look_up_keys(self, table: str, layout: Layout, keys: np.ndarray) -> np.ndarray:
        """Returns the row of each key. The keys must be of this shard's buckets."""
        first_bucket = self.spans[table].start // layout.bucket_rows
        if self.device.type == "cpu":
            return layout.lookup(self.keys[table].numpy(), keys, first_bucket)
        return look_up_on_device(layout, self.keys[table], keys, first_bucket)

    def pooled(self, bags: Mapping[str, Bags], stride: int) -> Tensor:
        """Sums each bag over the ids that lie here, and pads to `stride` bags: [stride, pooled features, dim]."""
        assert self.bag_module
        names, ids, weights = list(self.pooled_features), [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        lengths = np.zeros((len(names), stride), np.int64)
        for number, (name, table) in enumerate(self.pooled_features.items()):
            if (feature := bags.get(name)) is not None:
                span = self.spans[table]
                local = (feature.ids >= span.start) & (feature.ids < span.stop)
                ids.append(feature.ids[local] - span.start)
                weights.append(np.ones(len(ids[-1]), np.float32) if feature.weights is None else feature.weights[local])
                lengths[number, : len(feature)] = np.diff(lengths_to_offsets(local)[feature.offsets])
        batch = self._jagged(names, np.concatenate(ids), lengths.ravel(), np.concatenate(weights))
        return self.bag_module(batch).values().view(stride, len(names), -1)[:, :, : self.dim]

    def vectors(self, table: str, rows: np.ndarray) -> Tensor:
        """Returns rows of one of the `sequence_tables`: [rows, dim]."""
        assert self.sequence_module
        lengths = np.array([len(rows) if other == table else 0 for other in self.sequence_tables])
        batch = self._jagged(self.sequence_tables, rows - self.spans[table].start, lengths)
        return self.sequence_module(batch)[table].values()[:, : self.dim]

    def _jagged(
        self, keys: list[str], ids: np.ndarray, lengths: np.ndarray, weights: np.ndarray | None = None
    ) -> KeyedJaggedTensor:
        scales = None if weights is None else torch.from_numpy(weights)
        return KeyedJaggedTensor(keys, torch.from_numpy(ids), scales, torch.from_numpy(lengths)).to(self.device)


def has_sequence_feature(export: Export, table: str) -> bool:
    """Whether any feature of the table needs a vector for each id, rather than their sum."""
    return any(export.features.features[name].is_sequence for name in export.features.tables[table])


def look_up_on_device(layout: Layout, row_keys: Tensor, keys: np.ndarray, first_bucket: int) -> np.ndarray:
    """Does `Layout.lookup` in torch, for a ZCH map on any device, by trying all of a key's probes at once."""
    device, height, parts = row_keys.device, layout.bucket_rows, [np.empty(0, np.int64)]
    for start in range(0, len(keys), KEYS_PER_PROBE_BATCH):
        batch = keys[start : start + KEYS_PER_PROBE_BATCH]
        wanted, home = (torch.tensor(array, device=device)[:, None] for array in (batch, home_slots(batch, height)))
        bucket_start = (wanted % layout.buckets - first_bucket) * height
        probes = bucket_start + (home + torch.arange(min(PROBES, height), device=device)) % height
        # The row for unknown keys is its bucket's last, so any match is smaller.
        rows = torch.where(row_keys[probes] == wanted, probes, bucket_start + height - 1).amin(1)
        parts.append(rows.cpu().numpy() + first_bucket * height)
    return np.concatenate(parts)
