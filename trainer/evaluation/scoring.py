"""Scores stored rows for their metrics, a batch at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from features.io.user_tables import with_scores
from features.store.manifest import ROW_ID, TIME
from trainer.batch.columns import KeyMaps
from trainer.batch.input_layout import InputLayout
from trainer.batch.packed_batch import PackedBatch
from trainer.config.pipeline import MetricColumns
from trainer.config.segments import Segment
from trainer.config.tasks import Tasks
from trainer.data.rows import StoredRows
from trainer.metrics.report import Report


class ScoreFile:
    """Each row's id, time, labels and scores. There is a file once there is a row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: pq.ParquetWriter | None = None

    def add(self, rows: pa.Table) -> None:
        self.writer = self.writer or pq.ParquetWriter(self.path, rows.schema)
        self.writer.write_table(rows)

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def _as_due(rows: pa.Table, tasks: Tasks) -> pa.Table:
    """Without the labels that other rows' windows have brought along."""
    for label in {task.label for task in tasks if task.due}:
        due = np.any([rows[task.due].to_numpy() for task in tasks if task.label == label], axis=0)
        rows = rows.set_column(rows.column_names.index(label), label, pc.if_else(due, rows[label], None))
    return rows


def score_rows(
    rows: StoredRows,
    segments: Sequence[Segment],
    maps: KeyMaps,
    tasks: Tasks,
    outputs_of: Callable[[PackedBatch], np.ndarray],
    wanted: MetricColumns | None,
    file: ScoreFile | None = None,
) -> dict[str, Any]:
    """With nothing `wanted` it only scores, as the ranks after the first do."""
    report, kept = (
        Report(tasks, wanted or MetricColumns()),
        [ROW_ID, TIME, *(own for own in tasks.columns if own not in tasks.dues)],
    )
    columns = [*report.columns, *(kept if file else [])]
    for batch in rows.batches(segments, columns, maps, InputLayout(rows.features).scoring_batch_size):
        outputs = outputs_of(batch.packed)
        if wanted:
            report.add(batch.others, tasks.logits(outputs))
        if file:
            file.add(with_scores(_as_due(batch.others, tasks).select(kept), tasks.score_columns(outputs)))
    return report.result()
