"""Scores stored rows for their metrics, a batch at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from features.store.manifest import ROW_ID, TIME
from trainer.data.packed import Packed
from trainer.data.rows import StoredRows
from trainer.examples import Maps
from trainer.metrics import with_scores
from trainer.metrics.report import Report
from trainer.segments import Segment
from trainer.settings import MetricColumns

BATCH = 8192


class ScoreFile:
    """Each row's id, time, label and score. There is a file once there is a row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: pq.ParquetWriter | None = None

    def add(self, rows: pa.Table) -> None:
        self.writer = self.writer or pq.ParquetWriter(self.path, rows.schema)
        self.writer.write_table(rows)

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def score_rows(
    rows: StoredRows,
    segments: Sequence[Segment],
    maps: Maps,
    logits_of: Callable[[Packed], np.ndarray],
    wanted: MetricColumns | None,
    file: ScoreFile | None = None,
) -> dict[str, Any]:
    """With nothing `wanted` it only scores, as the ranks after the first do."""
    report, kept = Report([rows.label], wanted or MetricColumns()), [ROW_ID, TIME, rows.label]
    for batch in rows.batches(segments, [*report.columns, *(kept if file else [])], maps, BATCH):
        logits = logits_of(batch.packed)
        if wanted:
            report.add(batch.others, {rows.label: logits})
        if file:
            file.add(with_scores(batch.others.select(kept), logits))
    return report.result()
