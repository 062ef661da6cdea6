"""Holds an export, as it was stored, against its checkpoint on real rows. Only those rows' vectors are kept."""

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
from trainer.checkpoint.tensor_files import read_tensors
from trainer.checkpoint.writer import read_table
from trainer.config.sections.serving import ExportSpec
from trainer.config.segments import Segment
from trainer.config.tasks import Tasks
from trainer.data.plan import concatenate
from trainer.data.rows import StoredRows
from trainer.embeddings.shards import ROWS
from trainer.embeddings.table import scoring_map
from trainer.export.items import index_figures
from trainer.export.origin import ExportSource, missing_for_scoring
from trainer.export.writing import trained_model
from trainer.metrics.importance import permutation_importance
from trainer.models.base import ModelWithEncoder
from trainer.serving.inputs.featurizer import RowFeaturizer
from trainer.serving.stored.export import Export
from trainer.serving.stored.row_format import RowFormat
from trainer.serving.weights.dense import build_dense_module, load_dense
from trainer.serving.weights.forward import dense_inputs, finite_outputs
from trainer.serving.weights.tables import pool_bags

CPU = torch.device("cpu")
SCORE_TOLERANCE = 1e-4
IMPORTANCE_ROWS, TIMELINE_ROWS = 20_000, 256


class _Excerpt:
    """Some rows of every table, as `Tables`."""

    def __init__(self, rows: Mapping[str, np.ndarray], tables: Mapping[str, str]) -> None:
        self.rows, self.tables, self.vectors = rows, tables, dict[str, np.ndarray]()
        self.maps: KeyMaps = {}

    def steps(self, name: str, bags: Bags) -> Tensor:
        table = self.tables[name]
        return torch.from_numpy(self.vectors[table][np.searchsorted(self.rows[table], bags.ids)])

    def pooled(self, bags: Mapping[str, Bags]) -> Tensor:
        return torch.cat(
            [pool_bags(self.steps(name, own), np.arange(len(own.ids)), [own]) for name, own in bags.items()]
        )


@dataclass(frozen=True)
class Checked:
    figures: dict[str, float]
    """Of what the precision changed."""
    importance: Callable[[], dict[str, float]]
    """Works out each feature's on the same rows."""


def check_export(export: Export, origin: ExportSource, settings: ExportSpec) -> Checked:
    """Raises unless they agree as far as the precision allows."""
    features, model, most = export.features, trained_model(origin), settings.check_rows
    # Each row of such a model costs a pass over its events, and in fp32 there is no change of AUC to measure.
    stored, logs = _sample(
        export, origin, min(most, TIMELINE_ROWS) if model.reading and settings.precision == "fp32" else most
    )
    asked: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {table: [] for table in origin.saved.maps}

    @lru_cache(1)
    def owners(table: str) -> np.ndarray:
        head = read_tensors(origin.folder, f"table-{table}")
        return scoring_map(head["keys"].numpy(), head["updated"].numpy())

    def look_up(table: str, keys: np.ndarray) -> np.ndarray:
        asked[table].append((keys, origin.saved.maps[table].layout.lookup(owners(table), keys)))
        return asked[table][-1][1]

    maps = {table: partial(look_up, table) for table in asked}
    examples = FeatureBatch.from_columns(logs.feature_columns(stored), features, maps, len(stored))
    bags = dict(examples.bags)
    for spans in examples.timelines.values():
        bags |= look_up_keys(spans.log.events.take(spans.event_indices()), features, maps).bags
    owners.cache_clear()
    rows = {t: np.unique(np.concatenate([bags[n].ids for n in names])) for t, names in features.tables.items()}
    tables = {name: table for table, names in features.tables.items() for name in names}
    ours, theirs, form = _Excerpt(rows, tables), _Excerpt(rows, tables), RowFormat(settings.precision, model.table_dim)
    ours.maps = theirs.maps = {table: _as_answered(own) for table, own in asked.items() if model.reading}
    for table, wanted in rows.items():
        theirs.vectors[table] = _of_checkpoint(origin, table, wanted, form.dim)
        ours.vectors[table] = _of_export(export, table, wanted, form, asked.get(table, []))
        if not (abs(ours.vectors[table] - theirs.vectors[table]) <= _tolerance(theirs.vectors[table], form)).all():
            raise _unlike(f"table {table} has other vectors")

    (dense, warning), tasks, layout = (
        load_dense(export, build_dense_module(export), CPU),
        export.tasks,
        model.front.layout,
    )
    whole = ModelWithEncoder(model)
    exported, reference = (
        finite_outputs(examples, model, ours, dense, CPU),
        finite_outputs(examples, model, theirs, whole, CPU),
    )
    expected = reference if form.precision == "fp32" else finite_outputs(examples, model, ours, whole, CPU)
    if warning or _largest_change(tasks, exported, expected) > SCORE_TOLERANCE:
        raise _unlike(warning or "its dense part gives other scores")
    RowFeaturizer(export, None)  # reads the side tables and the state back

    def importance() -> dict[str, float]:
        if tasks.main.loss.kind != "binary" or model.reading:
            return {}
        some = examples[0 : IMPORTANCE_ROWS * layout.scoring_batch_size // MAX_SCORING_ROWS]
        embeddings, numbers = dense_inputs(some, layout, theirs, CPU)
        return permutation_importance(
            lambda *inputs: tasks.logits(whole(*inputs).numpy())[tasks.main.name],
            layout,
            features.stored,
            (embeddings, numbers.clone()),
            tasks.main.labels(stored)[: len(some)],
        )

    figures = _changes(tasks, stored, exported, reference, settings)
    return Checked(figures | (index_figures(export, stored, logs) if export.record.retrieval else {}), importance)


def _as_answered(asked: list[tuple[np.ndarray, np.ndarray]]) -> Callable[[np.ndarray], np.ndarray]:
    keys, rows = map(np.concatenate, zip(*asked, strict=True))
    index = KeyIndex(keys)
    return lambda wanted: rows[index.places(wanted)]


def _sample(export: Export, origin: ExportSource, most: int) -> tuple[pa.Table, StoredEventLogs]:
    """The first rows of the holdout, or failing that of the newest day."""
    record, features = export.record, export.features
    rows = StoredRows(origin.store, origin.manifests, features, record.label)
    columns = [*export.tasks.columns, *required_columns(features, origin.saved.maps)]
    for segments in (origin.holdout, *([Segment(day)] for day in reversed(list(origin.manifests)))):
        found, used = list[pa.Table](), list[Segment]()
        for segment in segments:
            if sum(map(len, found)) < most and not missing_for_scoring(record, [segment], origin.manifests):
                used.append(segment)
                with closing(rows.tables([segment], columns)) as tables:
                    while sum(map(len, found)) < most and (table := next(tables, None)) is not None:
                        found.append(table)
        if sum(map(len, found)):
            return concatenate(found)[:most], rows.logs(used)
    raise RecmillError("The store has no rows with this model's features, to check the export on.")


def _of_checkpoint(origin: ExportSource, table: str, wanted: np.ndarray, dim: int) -> np.ndarray:
    vectors = np.full((len(wanted), dim), np.nan, np.float32)
    for block, read in read_table(origin.folder, origin.saved, table)[1]:
        own = slice(*np.searchsorted(wanted, [block.row, block.row + block.rows]))
        if own.start < own.stop:
            saved, places = read(), wanted[own] - block.row
            weight = saved["weight"]
            if ROWS in saved:  # what it lacks finds the zeros at the end
                places, weight = (
                    find_in_sorted(places, saved[ROWS].numpy()),
                    torch.nn.functional.pad(weight, (0, 0, 0, 1)),
                )
            vectors[own, block.column : block.column + block.columns] = weight[torch.from_numpy(places)].float().numpy()
    return vectors


def _of_export(
    export: Export, table: str, wanted: np.ndarray, form: RowFormat, asked: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    height, vectors = export.features.table_heights()[table], np.full((len(wanted), form.dim), np.nan, np.float32)
    owners = np.empty(height if asked else 0, np.int64)
    for first, rows, keys in export.rows(table, 0, height):
        own = slice(*np.searchsorted(wanted, [first, first + len(rows)]))
        vectors[own] = form.decode(rows[wanted[own] - first])
        if keys is not None:
            owners[first : first + len(rows)] = keys
    for keys, rows in asked:
        if not np.array_equal(export.features.zch_tables()[table].layout.lookup(owners, keys), rows):
            raise _unlike(f"table {table} gives ids other rows")
    return vectors


def _tolerance(vectors: np.ndarray, form: RowFormat) -> np.ndarray | float:
    """Half a step of the row's codes, and what float16 loses of a value, a scale or a bias."""
    if form.precision == "fp32":
        return 0
    step = np.ptp(vectors, axis=1, keepdims=True) / (2**form.bits - 1) if form.bits <= 8 else 0
    return step / 2 + abs(vectors).max(axis=1, keepdims=True) * 4e-3 + 2e-5


def _largest_change(tasks: Tasks, outputs: np.ndarray, reference: np.ndarray) -> float:
    """Of any score. That of a number over 1 counts as a share of it."""
    pairs = zip(tasks.scores(outputs).values(), tasks.scores(reference).values(), strict=True)
    return max(float((abs(ours - theirs) / np.maximum(1, abs(theirs))).max()) for ours, theirs in pairs)


def _changes(
    tasks: Tasks, rows: pa.Table, exported: np.ndarray, reference: np.ndarray, settings: ExportSpec
) -> dict[str, float]:
    figures = {"rows": len(rows), "max_score_change": _largest_change(tasks, exported, reference)}
    for task in (task for task in tasks if task.loss.kind == "binary"):
        ours, theirs = (auc(task.labels(rows), tasks.logits(each)[task.name]) for each in (exported, reference))
        if ours is None or theirs is None:
            continue
        figures |= {"auc": ours, "auc_change": ours - theirs} if task is tasks.main else {}
        if settings.max_auc_drop is not None and theirs - ours > settings.max_auc_drop:
            raise RecmillError(
                f"As {settings.precision}, the AUC{f' of {task.name}' * (len(tasks) > 1)} falls from {theirs:.4f} to "
                f"{ours:.4f}, which breaks export.max_auc_drop ({settings.max_auc_drop}). Export this checkpoint at a "
                "higher precision."
            )
    return figures


def _unlike(problem: str) -> RecmillError:
    return RecmillError(f"The export differs from its checkpoint, and was not kept: {problem}.")
