"""The store's files that no digest covers, and that can so be replaced where they are."""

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
from spark_jobs.scoring.job import RECORD, ScoresRecord

Marks = Callable[[pa.Table], np.ndarray]


@dataclass(frozen=True)
class Sifting:
    area: str
    file: Location
    marks: Marks
    """Gives the rows that are to go."""

    def __call__(self, dry_run: bool) -> int:
        return drop_rows(self.file, self.marks, dry_run)


def siftings(
    pipeline: DataPipeline,
    store: Store,
    manifests: Mapping[date, Manifest],
    suppression: SuppressionList,
    row_ids: Mapping[date, np.ndarray],
) -> Iterator[Sifting]:
    columns = suppression.columns(pipeline)

    def files(area: str, folder: Location, marks: Marks) -> Iterator[Sifting]:
        names = (entry.base_name for entry in folder.all_children() if not entry.base_name.startswith("_"))
        return (Sifting(area, folder / name, marks) for name in names if name.endswith(".parquet"))

    for day, manifest in manifests.items():
        yield from (
            Sifting("rejects", store.rejects(day) / name, suppression.in_rejects) for name in manifest.reject_files
        )
    for folder, key in {own.folder: own.key for manifest in manifests.values() for own in manifest.sides}.items():
        if columns.keys() & {
            *key,
            *(name for m in manifests.values() for s in m.sides if s.folder == folder for name in s.columns),
        }:
            yield from files("side tables", store.root / folder, partial(rows_with_keys, key=key, keys=columns))
    for name, spec in pipeline.outcomes.items():
        if parts := {key_part_column(n): columns[own] for n, own in enumerate(spec.key) if own in columns}:
            yield from files("outcomes", store.root / "outcomes" / name, partial(_among, parts))
    kept = {name: own for name, own in columns.items() if name in pipeline.source.keep}
    for day in manifests if kept else row_ids:  # scores outlast a day's rows
        marks = partial(_of_scores, row_ids.get(day, NO_KEYS), kept)
        yield from files("scores", store.root / "scores" / f"dt={day}", marks)


def _of_scores(row_ids: np.ndarray, kept: Mapping[str, np.ndarray], rows: pa.Table) -> np.ndarray:
    return _among({ROW_ID: row_ids}, rows) | rows_with_keys(rows, [], kept)


def _among(listed: Mapping[str, np.ndarray], rows: pa.Table) -> np.ndarray:
    marks = [np.isin(rows[name].to_numpy(), own) for name, own in listed.items() if name in rows.column_names]
    return np.any([np.zeros(len(rows), bool), *marks], axis=0)


def recount_scores(store: Store, manifest: Manifest) -> None:
    """Scores of an older build of the day have other row ids, so they go. The next job makes them again."""
    folder = store.root / "scores" / f"dt={manifest.day}"
    with suppress(FileNotFoundError):
        if (record := ScoresRecord.read(folder / RECORD)).basis.startswith(manifest.content_fingerprint):
            (folder / RECORD).replace(record.model_copy(update={"rows": manifest.rows}).encode())
            return
    folder.remove()
