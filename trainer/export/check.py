"""Checks an export, as it was stored, against its checkpoint on real rows.

Only the embeddings that the sampled rows look up are kept in memory.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from features.columns.hashing import KeyIndex
from features.quality.auc import auc
from features.runtime.errors import RecmillError
from features.zch.counts import find_in_sorted
from trainer.batch.bags import Bags
from trainer.batch.columns import KeyMaps, required_columns
from trainer.batch.feature_batch import FeatureBatch, look_up_keys
from trainer.batch.input_layout import MAX_SCORING_ROWS
from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.checkpoint.tensor_files import read_table, read_tensors
from trainer.config.sections.serving import ExportSpec
from trainer.config.segments import Segment
from trainer.config.tasks import Tasks
from trainer.data.read_plan import concatenate
from trainer.data.stored_rows import StoredRows
from trainer.embeddings.storage.shards import SPARSE_ROWS
from trainer.embeddings.table import scoring_map
from trainer.evaluation.importance import permutation_importance
from trainer.export.exporter import exporter_for
from trainer.export.source import ExportSource, missing_for_scoring
from trainer.export.writing import trained_model
from trainer.models.base import ModelWithEncoder
from trainer.serving.inputs.featurizer import RowFeaturizer
from trainer.serving.stored.export import Export
from trainer.serving.stored.row_format import RowFormat
from trainer.serving.weights.dense import build_dense_module, load_dense
from trainer.serving.weights.forward import dense_inputs, finite_outputs
from trainer.serving.weights.tables import pool_bags

CPU = torch.device("cpu")
SCORE_TOLERANCE = 1e-4
IMPORTANCE_ROWS = 20_000
TIMELINE_ROWS = 256
"""The most rows to check an fp32 timeline model on. Each costs a pass over its events, and the AUC cannot change."""
Lookups = list[tuple[np.ndarray, np.ndarray]]
"""The lookups in one ZCH map, each as its keys and the row indices that they resolved to."""


@dataclass
class _SampledTables:
    """Implements `ScoringTables` for some rows of every table."""

    table_of_feature: Mapping[str, str]
    row_indices: Mapping[str, np.ndarray]
    """By table, the sorted indices of the rows that `vectors` has."""
    vectors: Mapping[str, np.ndarray]
    maps: KeyMaps

    def look_up_steps(self, name: str, bags: Bags) -> Tensor:
        table = self.table_of_feature[name]
        return torch.from_numpy(self.vectors[table][np.searchsorted(self.row_indices[table], bags.ids)])

    def pool(self, bags: Mapping[str, Bags]) -> Tensor:
        return torch.cat(
            [pool_bags(self.look_up_steps(name, bag), np.arange(len(bag.ids)), [bag]) for name, bag in bags.items()]
        )


@dataclass(frozen=True)
class ExportCheck:
    """What `check_export` measured."""

    metrics: dict[str, float]
    """How much the export's precision changed scores and AUC, and a retrieval index's recall."""
    importance: Callable[[], dict[str, float]]
    """Computes each feature's permutation importance on the same rows, or returns {} if the model has none."""


def check_export(export: Export, source: ExportSource, settings: ExportSpec) -> ExportCheck:
    """Raises unless the export's maps, vectors and scores are the checkpoint's, as far as its precision allows."""
    features, tasks = export.features, export.tasks
    model = trained_model(source)
    max_rows = settings.check_rows
    if model.sequencer and settings.precision == "fp32":
        max_rows = min(max_rows, TIMELINE_ROWS)
    sample, logs = _sample_rows(export, source, max_rows)
    batch, table_rows, lookups = _look_up_in_checkpoint(export, source, sample, logs)

    row_format = RowFormat(settings.precision, model.table_dim)
    checkpoint_vectors, export_vectors = {}, {}
    for table, rows in table_rows.items():
        checkpoint_vectors[table] = expected = _checkpoint_vectors(source, table, rows, row_format.dim)
        export_vectors[table] = actual = _export_vectors(export, table, rows, row_format, lookups.get(table, []))
        if not (abs(actual - expected) <= _tolerance(expected, row_format)).all():
            raise _mismatch(f"table {table} has other vectors")
    table_of_feature = {name: table for table, names in features.tables.items() for name in names}
    # A model of timelines looks its events' keys up again as it scores.
    maps = {table: _replay(table_lookups) for table, table_lookups in lookups.items()} if model.sequencer else {}
    checkpoint_tables = _SampledTables(table_of_feature, table_rows, checkpoint_vectors, maps)
    export_tables = _SampledTables(table_of_feature, table_rows, export_vectors, maps)

    export_dense, warning = load_dense(export, build_dense_module(export), CPU)
    checkpoint_dense = ModelWithEncoder(model)
    outputs = finite_outputs(batch, model, export_tables, export_dense, CPU)
    reference = finite_outputs(batch, model, checkpoint_tables, checkpoint_dense, CPU)
    # The dense parts are compared on the same vectors, so that rounding in the tables does not count against them.
    is_exact = row_format.precision == "fp32"
    expected = reference if is_exact else finite_outputs(batch, model, export_tables, checkpoint_dense, CPU)
    if warning or _max_score_change(tasks, outputs, expected) > SCORE_TOLERANCE:
        raise _mismatch(warning or "its dense part gives other scores")
    RowFeaturizer(export, None)  # reads the side tables and the state back

    def importance() -> dict[str, float]:
        if tasks.main.loss.kind != "binary" or model.sequencer:
            return {}
        layout = model.front.layout
        head = batch[0 : IMPORTANCE_ROWS * layout.scoring_batch_size // MAX_SCORING_ROWS]
        embeddings, numbers = dense_inputs(head, layout, checkpoint_tables, CPU)
        return permutation_importance(
            lambda *inputs: tasks.logits(checkpoint_dense(*inputs).numpy())[tasks.main.name],
            layout,
            features.stored,
            (embeddings, numbers.clone()),
            tasks.main.labels(sample)[: len(head)],
        )

    metrics = _check_auc(tasks, sample, outputs, reference, settings)
    metrics |= exporter_for(export.model.family).check(export, sample, logs)
    return ExportCheck(metrics, importance)


def _look_up_in_checkpoint(
    export: Export, source: ExportSource, sample: pa.Table, logs: StoredEventLogs
) -> tuple[FeatureBatch, dict[str, np.ndarray], dict[str, Lookups]]:
    """Returns the sample as a batch under the checkpoint's maps, with each table's used row indices and lookups."""
    features = export.features
    lookups: dict[str, Lookups] = {table: [] for table in source.checkpoint.maps}

    @lru_cache(1)  # a map may be large
    def read_row_keys(table: str) -> np.ndarray:
        main_file = read_tensors(source.folder, f"table-{table}")
        return scoring_map(main_file["keys"].numpy(), main_file["updated"].numpy())

    def look_up(table: str, keys: np.ndarray) -> np.ndarray:
        rows = source.checkpoint.maps[table].layout.lookup(read_row_keys(table), keys)
        lookups[table].append((keys, rows))
        return rows

    maps = {table: partial(look_up, table) for table in lookups}
    batch = FeatureBatch.from_columns(logs.feature_columns(sample), features, maps, len(sample))
    bags = dict(batch.bags)
    for spans in batch.timelines.values():
        bags |= look_up_keys(spans.log.events.take(spans.event_indices()), features, maps).bags
    read_row_keys.cache_clear()
    table_rows = {
        table: np.unique(np.concatenate([bags[name].ids for name in names])) for table, names in features.tables.items()
    }
    return batch, table_rows, lookups


def _replay(lookups: Lookups) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a map that gives the keys of earlier lookups the same rows again."""
    keys, rows = map(np.concatenate, zip(*lookups, strict=True))
    index = KeyIndex(keys)
    return lambda queries: rows[index.positions_of(queries)]


def _sample_rows(export: Export, source: ExportSource, max_rows: int) -> tuple[pa.Table, StoredEventLogs]:
    """Returns the first rows of the holdout, or failing that of the newest day, with their timelines' events."""
    reader = StoredRows(source.store, source.manifests, export.features, export.record.label)
    columns = [*export.tasks.columns, *required_columns(export.features, source.checkpoint.maps)]
    single_days = [[Segment(day)] for day in reversed(list(source.manifests))]
    for segments in (source.holdout, *single_days):
        parts, used_segments = [], []
        row_count = 0
        for segment in segments:
            if row_count >= max_rows or missing_for_scoring(export.record, [segment], source.manifests):
                continue
            used_segments.append(segment)
            with closing(reader.tables([segment], columns)) as tables:
                for table in tables:
                    parts.append(table)
                    row_count += len(table)
                    if row_count >= max_rows:
                        break
        if row_count:
            return concatenate(parts)[:max_rows], reader.event_logs(used_segments)
    raise RecmillError("The store has no rows with this model's features, to check the export on.")


def _checkpoint_vectors(source: ExportSource, table: str, row_indices: np.ndarray, dim: int) -> np.ndarray:
    """Returns the checkpoint's vectors [len(row_indices), dim] at sorted row indices."""
    vectors = np.full((len(row_indices), dim), np.nan, np.float32)
    _, pieces = read_table(source.folder, source.checkpoint, table)
    for block, read in pieces:
        start, stop = np.searchsorted(row_indices, [block.row, block.row + block.rows])
        if start == stop:
            continue
        piece = read()
        offsets = row_indices[start:stop] - block.row
        weight = piece["weight"]
        if SPARSE_ROWS in piece:  # a row that a sparse piece lacks gets the offset -1, where zeros are appended
            offsets = find_in_sorted(offsets, piece[SPARSE_ROWS].numpy())
            weight = torch.nn.functional.pad(weight, (0, 0, 0, 1))
        columns = slice(block.column, block.column + block.columns)
        vectors[start:stop, columns] = weight[torch.from_numpy(offsets)].float().numpy()
    return vectors


def _export_vectors(
    export: Export, table: str, row_indices: np.ndarray, row_format: RowFormat, lookups: Lookups
) -> np.ndarray:
    """Returns the export's vectors at sorted row indices. Raises unless its map gives the same rows as `lookups`."""
    height = export.features.table_heights()[table]
    vectors = np.full((len(row_indices), row_format.dim), np.nan, np.float32)
    row_keys = np.empty(height if lookups else 0, np.int64)
    for first_row, row_bytes, keys in export.iter_row_blocks(table, 0, height):
        start, stop = np.searchsorted(row_indices, [first_row, first_row + len(row_bytes)])
        vectors[start:stop] = row_format.decode(row_bytes[row_indices[start:stop] - first_row])
        if keys is not None:
            row_keys[first_row : first_row + len(row_bytes)] = keys
    for keys, expected_rows in lookups:
        if not np.array_equal(export.features.zch_tables()[table].layout.lookup(row_keys, keys), expected_rows):
            raise _mismatch(f"table {table} gives ids other rows")
    return vectors


def _tolerance(vectors: np.ndarray, row_format: RowFormat) -> np.ndarray | float:
    """Half a quantization step of each row, plus what float16 loses of a value, a scale or a bias."""
    if row_format.precision == "fp32":
        return 0
    step = np.ptp(vectors, axis=1, keepdims=True) / (2**row_format.bits - 1) if row_format.bits <= 8 else 0
    return step / 2 + abs(vectors).max(axis=1, keepdims=True) * 4e-3 + 2e-5


def _max_score_change(tasks: Tasks, outputs: np.ndarray, reference: np.ndarray) -> float:
    """The change is absolute, or relative where a score's size is over 1."""
    pairs = zip(tasks.scores(outputs).values(), tasks.scores(reference).values(), strict=True)
    return max(float((abs(actual - expected) / np.maximum(1, abs(expected))).max()) for actual, expected in pairs)


def _check_auc(
    tasks: Tasks, rows: pa.Table, outputs: np.ndarray, reference: np.ndarray, settings: ExportSpec
) -> dict[str, float]:
    """Returns the changes from the checkpoint's `reference` outputs. Raises if a task breaks `export.max_auc_drop`."""
    metrics = {"rows": len(rows), "max_score_change": _max_score_change(tasks, outputs, reference)}
    for task in tasks:
        if task.loss.kind != "binary":
            continue
        before = auc(task.labels(rows), tasks.logits(reference)[task.name])
        after = auc(task.labels(rows), tasks.logits(outputs)[task.name])
        if before is None or after is None:
            continue
        if task is tasks.main:
            metrics |= {"auc": after, "auc_change": after - before}
        if settings.max_auc_drop is not None and before - after > settings.max_auc_drop:
            subject = f"AUC of {task.name}" if len(tasks) > 1 else "AUC"
            raise RecmillError(
                f"As {settings.precision}, the {subject} falls from {before:.4f} to {after:.4f}, which breaks "
                f"export.max_auc_drop ({settings.max_auc_drop}). Export this checkpoint at a higher precision."
            )
    return metrics


def _mismatch(problem: str) -> RecmillError:
    return RecmillError(f"The export differs from its checkpoint, and was not kept: {problem}.")
