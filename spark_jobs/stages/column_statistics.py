"""The figures that a manifest has for each column."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import Ragged
from features.config.outcomes import outcome_key_column
from features.config.pipeline import DataPipeline
from features.quality import histograms
from features.store.manifest import ROW_ID, TIME, ColumnRecord


def describe_column(pipeline: DataPipeline, name: str, column: pa.ChunkedArray, unknown: int | None) -> ColumnRecord:
    encoding: Any = {TIME: "time", ROW_ID: "row_id"}.get(
        name, {"key": "zch_key", "weight": "weight"}.get(name.partition("__")[2], "raw")
    )
    if feature := pipeline.stored.get(name):
        encoding = "zch_row" if feature.zch else "index" if feature.table_rows else "dense"
    elif name in pipeline.labels:
        encoding = "label"
    elif any(name in timeline.columns for timeline in pipeline.timelines.values()) or name in map(
        outcome_key_column, pipeline.outcomes
    ):
        encoding = "pointer"
    return describe_values(encoding, column, unknown)


def describe_values(encoding: Any, column: pa.ChunkedArray, unknown: int | None) -> ColumnRecord:
    cells, figures = Ragged.leaves(column), {}
    if encoding in ("dense", "label", "index", "time") and len(cells.values):
        values = cells.values.cast(pa.int64()) if encoding == "time" else cells.values
        figures = pc.min_max(values).as_py() | (
            {"sum": pc.sum(values).as_py()} if encoding in ("dense", "label") else {}
        )
    if encoding in ("dense", "label"):
        figures["histogram"] = histograms.number_histogram(cells.values.to_numpy())
    elif encoding in ("index", "zch_key"):
        figures["histogram"] = histograms.id_histogram(cells.values.to_numpy())
    missing = int((cells.lengths == 0).sum())
    return ColumnRecord(
        encoding=encoding, type=str(column.type), missing=missing, values=len(cells.values), unknown=unknown, **figures
    )


def combine_columns(files: Sequence[Mapping[str, ColumnRecord]]) -> dict[str, ColumnRecord]:
    """A day's statistics, from those of its files."""
    combined = {}
    ways: dict[str, Any] = dict.fromkeys(("missing", "values", "sum", "unknown"), sum)
    ways |= {"min": min, "max": max, "histogram": histograms.merge_histograms}
    for name, first in files[0].items() if files else ():
        known = {field: [v for file in files if (v := getattr(file[name], field)) is not None] for field in ways}
        figures = {field: ways[field](values) for field, values in known.items() if values}
        if first.encoding in ("dense", "label"):
            figures["histogram"] = histograms.merge_rare_bins(figures["histogram"])
        combined[name] = first.model_copy(update=figures)
    return combined
