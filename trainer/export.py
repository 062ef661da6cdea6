"""Writes the folder that `trainer.serving` scores with."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from features.locations import Location
from features.pipeline import DataPipeline
from features.point_in_time import compacted
from features.store import Store
from features.store.chains import ChainFiles
from features.store.manifest import Manifest
from trainer.embeddings.blocks import Block
from trainer.embeddings.table import scoring_map
from trainer.loop.checkpoint import read_table, read_tensors
from trainer.loop.checkpoint_records import Checkpoint
from trainer.loop.course import new_model
from trainer.segments import Segment
from trainer.serving.past import Clock
from trainer.serving.scorer import RECORD, ExportRecord
from trainer.settings import Pipeline


def export(
    folder: Path, pipeline: Pipeline, checkpoint: Location, saved: Checkpoint, newest: Manifest, holdout: list[Segment]
) -> None:
    """From a checkpoint's folder and record. Side tables and point-in-time state are those of the day `newest`."""
    model = new_model(pipeline)
    save_file(read_tensors(checkpoint, "dense"), folder / "dense.safetensors")
    for name, rows in pipeline.data.heights().items():
        head, pieces = read_table(checkpoint, saved, name)
        whole = Block(0, saved.maps[name].layout.rows if name in saved.maps else rows, 0, model.table_dim)
        tensors = {"weight": torch.empty(whole.rows, whole.columns)}
        for block, read in pieces:
            tensors["weight"][block.within(whole)] = read()["weight"]
        if name in saved.maps:
            tensors["keys"] = torch.from_numpy(scoring_map(head["keys"].numpy(), head["updated"].numpy()))
        save_file(tensors, folder / f"table-{name}.safetensors")
    data, store = pipeline.data, Store(pipeline.data.store)
    source = data.source
    null_values = dict.fromkeys(data.column_users(), source.null_values)
    decimals, sides = dict[str, str](), list[list[str]]()
    for join, copy in zip(source.joins, newest.sides, strict=True):
        if copy.columns:  # one that only `where` or a label used has nothing for scoring
            pq.write_table(store.side_table(copy).rows, folder / f"side-{len(sides)}.parquet")
            sides.append(copy.key)
            null_values |= dict.fromkeys(copy.columns, join.null_values)
            decimals |= dict.fromkeys(copy.columns, join.decimal) if join.decimal else {}
    for name, feature in data.past.items():
        files, chain = ChainFiles(store.root / "past" / name), newest.past[name].chain
        events = pa.concat_tables(link for part in range(feature.parts) for link in files.chain(chain, part))
        events = compacted(feature, events, newest.day, source.timezone)
        pq.write_table(events, folder / f"past-{name}.parquet", use_compliant_nested_type=False)
    record = ExportRecord(
        feature_set=_with_layouts(data, saved),
        label=pipeline.label,
        inputs=newest.inputs_like(pipeline.model_inputs),
        model=pipeline.model.type,
        options=model.config.model_dump(),
        null_values={column: spellings for column, spellings in null_values.items() if spellings},
        decimals=decimals,
        side_keys=sides,
        clock=Clock(source.time, source.time_format, source.timezone, newest.day),
        trained=saved.seen,
        holdout=holdout,
    )
    (folder / RECORD).write_bytes(record.encode())


def _with_layouts(data: DataPipeline, saved: Checkpoint) -> dict[str, Any]:
    """The features, with each ZCH table in the shape that the checkpoint has, whatever the pipeline says by now."""
    portable = data.portable()
    for table, own in saved.maps.items():
        shape = {"size": own.layout.rows, "buckets": own.layout.buckets, "max_load": 1}
        for name in (name for name in data.features if data.table_of(name) == table):
            if (spec := data.features[name].zch) and spec.layout != own.layout:
                portable["features"][name]["zch"] = shape
    return portable
