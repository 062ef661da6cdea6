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
from trainer.batch.uploads import upload
from trainer.serving.stored.export import Export
from trainer.serving.stored.row_format import RowFormat

KEYS_PER_PROBE_BATCH = 2**16


class ServingShard:
    """Holds the rows `spans[table]` of each table. Its methods take and return row indices of the whole table.

    A table with a sequence feature gives a vector for each id. The other tables are pooled on this device.
    """

    def __init__(self, export: Export, row_format: RowFormat, spans: Mapping[str, range], device: torch.device) -> None:
        features = export.features
        self.device = device
        self.dim = row_format.dim
        self.spans = {table: span for table, span in spans.items() if span}
        self.sequence_tables = [table for table in self.spans if has_sequence_feature(export, table)]
        pooled_tables = [table for table in self.spans if table not in self.sequence_tables]
        self.table_by_pooled_feature = {name: table for table in pooled_tables for name in features.tables[table]}

        def table_config(config_class: type, table: str, feature_names: list[str]) -> EmbeddingConfig:
            # Tables are called t0, t1, ... because a name such as `type` would clash with an nn.Module attribute.
            name = f"t{list(spans).index(table)}"
            precision = DataType[row_format.precision.upper()]
            return config_class(len(spans[table]), row_format.padded_dim, name, precision, feature_names)

        self.bag_module = self.sequence_module = None
        if pooled_tables:
            configs = [table_config(EmbeddingBagConfig, table, features.tables[table]) for table in pooled_tables]
            self.bag_module = quantized.EmbeddingBagCollection(
                configs, is_weighted=True, device=device, register_tbes=True
            )
        if self.sequence_tables:
            configs = [table_config(EmbeddingConfig, table, [table]) for table in self.sequence_tables]
            self.sequence_module = quantized.EmbeddingCollection(configs, device, register_tbes=True)
        self.table_content: dict[str, Tensor] = {}
        """For each table, a uint8 view [rows, bytes] of its memory in the quantized module."""
        self.row_keys: dict[str, Tensor] = {}
        """For each ZCH table, the key that owns each row."""
        for module, tables in ((self.bag_module, pooled_tables), (self.sequence_module, self.sequence_tables)):
            weights = module.tbes[0].split_embedding_weights(split_scale_shifts=False) if module else []
            for table, (content, _) in zip(tables, weights, strict=True):
                self.table_content[table] = content
                self._load_table(export, table)

    def _load_table(self, export: Export, table: str) -> None:
        span = self.spans[table]
        if table in export.features.zch_tables():
            self.row_keys[table] = torch.empty(len(span), dtype=torch.int64, device=self.device)
        for first_row, row_bytes, row_keys in export.iter_row_blocks(table, span.start, span.stop):
            local_rows = slice(first_row - span.start, first_row - span.start + len(row_bytes))
            self.table_content[table][local_rows, : row_bytes.shape[1]] = torch.from_numpy(row_bytes)
            if row_keys is not None:
                self.row_keys[table][local_rows] = torch.from_numpy(row_keys)

    def write_rows(
        self, table: str, row_indices: np.ndarray, row_bytes: np.ndarray, row_keys: np.ndarray | None
    ) -> None:
        """Overwrites rows with their stored bytes [rows, bytes] and, in a ZCH table, their keys."""
        local_rows = torch.from_numpy(row_indices - self.spans[table].start).to(self.device)
        self.table_content[table][local_rows, : row_bytes.shape[1]] = torch.from_numpy(row_bytes).to(self.device)
        if row_keys is not None:
            self.row_keys[table][local_rows] = torch.from_numpy(row_keys).to(self.device)

    def look_up_keys(self, table: str, layout: Layout, query_keys: np.ndarray) -> np.ndarray:
        """Returns the row index of each ZCH key. The keys must belong to this shard's buckets."""
        first_bucket = self.spans[table].start // layout.bucket_rows
        if self.device.type == "cpu":
            return layout.lookup(self.row_keys[table].numpy(), query_keys, first_bucket)
        return look_up_on_device(layout, self.row_keys[table], query_keys, first_bucket)

    def pool(self, bags: Mapping[str, Bags], stride: int) -> Tensor:
        """Sums each bag over the ids that this shard holds. Pads to `stride` bags: [stride, pooled features, dim]."""
        assert self.bag_module
        feature_names = list(self.table_by_pooled_feature)
        ids = [np.empty(0, np.int64)]
        id_weights = [np.empty(0, np.float32)]
        lengths = np.zeros((len(feature_names), stride), np.int64)
        for index, (name, table) in enumerate(self.table_by_pooled_feature.items()):
            if (feature_bags := bags.get(name)) is None:
                continue
            span = self.spans[table]
            is_local = (feature_bags.ids >= span.start) & (feature_bags.ids < span.stop)
            local_ids = feature_bags.ids[is_local] - span.start
            ids.append(local_ids)
            weights = feature_bags.weights
            id_weights.append(np.ones(len(local_ids), np.float32) if weights is None else weights[is_local])
            local_ids_before = lengths_to_offsets(is_local)  # a running count, as each local id adds 1
            lengths[index, : len(feature_bags)] = np.diff(local_ids_before[feature_bags.offsets])
        batch = self._make_kjt(feature_names, np.concatenate(ids), lengths.ravel(), np.concatenate(id_weights))
        return self.bag_module(batch).values().view(stride, len(feature_names), -1)[:, :, : self.dim]

    def look_up_rows(self, table: str, row_indices: np.ndarray) -> Tensor:
        """Returns the vectors [rows, dim] of the given rows of one of the `sequence_tables`."""
        assert self.sequence_module
        lengths = np.array([len(row_indices) if other == table else 0 for other in self.sequence_tables])
        ids, offsets = (
            upload(torch.from_numpy(array).int(), self.device)
            for array in (row_indices - self.spans[table].start, lengths_to_offsets(lengths))
        )
        # fbgemm's module is called directly, as torchrec's around it would read the lengths back from a GPU.
        return self.sequence_module.tbes[0](indices=ids, offsets=offsets)[:, : self.dim]

    def _make_kjt(
        self, feature_names: list[str], ids: np.ndarray, lengths: np.ndarray, id_weights: np.ndarray
    ) -> KeyedJaggedTensor:
        """It fills in the sizes per key, so that torchrec need not read them from a GPU."""
        length_per_key = lengths.reshape(len(feature_names), -1).sum(1)
        return KeyedJaggedTensor(
            keys=feature_names,
            values=upload(torch.from_numpy(ids), self.device),
            weights=upload(torch.from_numpy(id_weights), self.device),
            lengths=upload(torch.from_numpy(lengths), self.device),
            length_per_key=length_per_key.tolist(),
            offset_per_key=lengths_to_offsets(length_per_key).tolist(),
        )


def has_sequence_feature(export: Export, table: str) -> bool:
    """Whether any feature of the table needs a vector for each id, rather than their sum."""
    return any(export.features.features[name].is_sequence for name in export.features.tables[table])


def look_up_on_device(layout: Layout, row_keys: Tensor, query_keys: np.ndarray, first_bucket: int) -> np.ndarray:
    """Does `Layout.lookup` in torch, for a ZCH map on any device, by trying all of a key's probes at once."""
    device = row_keys.device
    bucket_rows = layout.bucket_rows
    results = [np.empty(0, np.int64)]
    for start in range(0, len(query_keys), KEYS_PER_PROBE_BATCH):
        batch = query_keys[start : start + KEYS_PER_PROBE_BATCH]
        queries = upload(torch.tensor(batch), device)[:, None]
        first_slots = upload(torch.tensor(home_slots(batch, bucket_rows)), device)[:, None]
        bucket_start = (queries % layout.buckets - first_bucket) * bucket_rows
        probes = bucket_start + (first_slots + torch.arange(min(PROBES, bucket_rows), device=device)) % bucket_rows
        # The row for unknown keys is the last of its bucket, so `amin` prefers any matching row.
        local_rows = torch.where(row_keys[probes] == queries, probes, bucket_start + bucket_rows - 1).amin(1)
        results.append(local_rows.cpu().numpy() + first_bucket * bucket_rows)
    return np.concatenate(results)
