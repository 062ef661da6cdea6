"""Removes forgotten ids' rows from rejects, side tables, outcomes and scores.

No fingerprint covers these files, so each is replaced under its own name.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa

from features.columns.side_table import rows_with_keys
from features.config.pipeline import DataPipeline
from features.engine.outcome_reader import key_part_column
from features.io.locations import Location
from features.store.maintenance.row_deletion import drop_rows
from features.store.manifest import ROW_ID, Manifest
from features.store.store import Store
from features.store.suppression import NO_KEYS, SuppressionList
from spark_jobs.scoring.job import SCORES_RECORD_NAME, ScoresRecord, scores_folder

RowMask = Callable[[pa.Table], np.ndarray]
"""Marks the rows of a file that are to be deleted."""


@dataclass(frozen=True)
class RowDeletion:
    """The deletion of the rows that `mask` marks from one file."""

    contents: str
    """What the file holds, as the report calls it."""
    file: Location
    mask: RowMask

    def run(self, dry_run: bool) -> int:
        """Returns how many rows were deleted, or would be."""
        return drop_rows(self.file, self.mask, dry_run)


def plan_row_deletions(
    pipeline: DataPipeline,
    store: Store,
    manifests: Mapping[date, Manifest],
    suppression: SuppressionList,
    row_ids: Mapping[date, np.ndarray],
) -> Iterator[RowDeletion]:
    """Yields a deletion for each file that could name a forgotten id. `row_ids` has each day's forgotten rows."""
    keys_by_column = suppression.keys_by_column(pipeline)
    for day, manifest in manifests.items():
        for name in manifest.reject_files:
            yield RowDeletion("rejects", store.rejects(day) / name, suppression.mentioned_in_rejects)

    side_keys = {}
    side_columns: dict[str, set[str]] = defaultdict(set)
    for manifest in manifests.values():
        for side in manifest.sides:
            side_keys[side.folder] = side.key
            side_columns[side.folder].update(side.key, side.columns)
    for folder, key in side_keys.items():
        if side_columns[folder] & keys_by_column.keys():
            mask = partial(rows_with_keys, key=key, ids_by_column=keys_by_column)
            yield from _deletions_in("side tables", store.root / folder, mask)

    for name, outcome in pipeline.outcomes.items():
        keys_by_part = {
            key_part_column(position): keys_by_column[column]
            for position, column in enumerate(outcome.key)
            if column in keys_by_column
        }
        if keys_by_part:
            yield from _deletions_in("outcomes", store.root / "outcomes" / name, partial(_has_any, keys_by_part))

    # A day's scores remain after gc has removed its rows, when no row ids are known. So if the ids are in a
    # `source.keep` column, which the scores copy, the scores of every day are searched by that column.
    kept_keys = {column: keys for column, keys in keys_by_column.items() if column in pipeline.source.keep}
    score_days = manifests.keys() if kept_keys else row_ids.keys()
    for day in score_days:
        mask = partial(_is_forgotten_score, row_ids.get(day, NO_KEYS), kept_keys)
        yield from _deletions_in("scores", scores_folder(store.root / "scores", day), mask)


def update_scores_record(store: Store, manifest: Manifest) -> None:
    """Updates the row count in the record of the day's scores.

    Scores of an older build of the day have other row ids, so they are removed. The next scoring job makes them again.
    """
    folder = scores_folder(store.root / "scores", manifest.day)
    with suppress(FileNotFoundError):
        record = ScoresRecord.read(folder / SCORES_RECORD_NAME)
        if record.matches_rows(manifest):
            (folder / SCORES_RECORD_NAME).replace(record.model_copy(update={"rows": manifest.rows}).encode())
            return
    folder.remove()


def _deletions_in(contents: str, folder: Location, mask: RowMask) -> Iterator[RowDeletion]:
    for entry in folder.all_children():
        if entry.base_name.endswith(".parquet") and not entry.base_name.startswith("_"):
            yield RowDeletion(contents, folder / entry.base_name, mask)


def _is_forgotten_score(row_ids: np.ndarray, kept_keys: Mapping[str, np.ndarray], rows: pa.Table) -> np.ndarray:
    return _has_any({ROW_ID: row_ids}, rows) | rows_with_keys(rows, [], kept_keys)


def _has_any(values_by_column: Mapping[str, np.ndarray], rows: pa.Table) -> np.ndarray:
    """Marks the rows in which any column has one of the values that are listed for it."""
    mask = np.zeros(len(rows), bool)
    for column in values_by_column.keys() & rows.column_names:
        mask |= np.isin(rows[column].to_numpy(), values_by_column[column])
    return mask
