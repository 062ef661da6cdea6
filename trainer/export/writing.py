"""Writes an export's files, each as soon as it is made."""

import zlib
from itertools import pairwise
from typing import Any

import safetensors.torch
import torch

from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError
from features.zch.layout import Layout
from trainer.checkpoint.records import Checkpoint
from trainer.checkpoint.tensor_files import read_tensors
from trainer.checkpoint.writer import read_table
from trainer.config.sections.serving import ExportSpec
from trainer.embeddings.table import scoring_map
from trainer.export.items import item_files
from trainer.export.origin import ExportSource
from trainer.export.program import program_of
from trainer.export.state import state_files, state_fingerprint
from trainer.export.tables import encoded, piece_starts, runs_of_rows, sparse_runs
from trainer.models.base import RankingModel
from trainer.planning.plan import new_model
from trainer.serving.stored.export import (
    DenseProgram,
    Export,
    ExportFiles,
    ExportRecord,
    RetrievalRecord,
    StateClock,
    piece_file,
)
from trainer.serving.stored.row_format import RowFormat
from trainer.serving.weights.dense import DENSE_PROGRAM_FILE, DENSE_WEIGHTS_FILE, program_target


def trained_model(origin: ExportSource) -> RankingModel:
    model = new_model(origin.pipeline)
    model.load_state_dict(read_tensors(origin.folder, "dense"))
    return model.eval()


def write_export(files: ExportFiles, origin: ExportSource, settings: ExportSpec) -> Export:
    """All but the record, which the caller writes once the rest has passed its check."""
    pipeline, newest, model, checksums = origin.pipeline, origin.newest, trained_model(origin), {}
    data, source, spec, program = pipeline.data, pipeline.data.source, pipeline.model, None

    def write(name: str, content: bytes) -> None:
        files.write(name, content)
        checksums[name] = zlib.crc32(content)

    # Copied, as safetensors refuses layers that share their weights.
    write(
        DENSE_WEIGHTS_FILE,
        safetensors.torch.save({k: own.clone().contiguous() for k, own in model.state_dict().items()}),
    )
    if settings.dense != "module":
        compiled = settings.dense == "aot"
        write(DENSE_PROGRAM_FILE, program_of(model, compiled))
        program = DenseProgram(compiled=compiled, made_for=program_target(compiled))

    form, starts, stored = RowFormat(settings.precision, model.table_dim), {}, dict[str, int]()
    for name, height in data.table_heights().items():
        head, pieces = read_table(origin.folder, origin.saved, name)
        mapped = origin.saved.maps.get(name)
        layout = mapped.layout if mapped else Layout(height, 1)
        starts[name] = piece_starts(layout, form.dim)
        edges = [*starts[name], layout.rows]
        runs = (
            sparse_runs(pieces, edges)
            if origin.saved.sparse
            else ({"weight": rows} for rows in runs_of_rows(pieces, edges, form.dim))
        )
        for (row, stop), tensors in zip(pairwise(edges), runs, strict=True):
            if (weight := encoded(tensors["weight"], form)) is None:
                raise RecmillError(f"Table {name} has values too large for {form.precision}. Export it as fp32.")
            tensors["weight"], own = weight, slice(row, stop)
            stored[name] = stored.get(name, 0) + len(weight)
            if mapped:
                tensors["keys"] = torch.from_numpy(scoring_map(head["keys"][own].numpy(), head["updated"][own].numpy()))
            write(piece_file(name, row), safetensors.torch.save(tensors))

    # A join that only `where` or a label used has nothing for scoring.
    joins = [(join, side) for join, side in zip(source.joins, newest.sides, strict=True) if side.columns]
    sides = [side for _, side in joins]
    for name, content in state_files(origin.store, newest, data, sides, source.timezone):
        write(name, content)
    null_values = dict.fromkeys(data.column_users(), source.null_values)
    null_values |= {column: join.null_values for join, side in joins for column in side.columns}
    record = ExportRecord(
        feature_set=_with_layouts(data, origin.saved),
        label=pipeline.tasks.main.label,
        tasks=pipeline.tasks.all,
        inputs=newest.input_spec_for(pipeline.model_inputs),
        model=f"model.py:{spec.name}" if spec.code else spec.type,
        options=model.config.model_dump(),
        parts=spec.parts(),
        null_values={column: spellings for column, spellings in null_values.items() if spellings},
        decimals={column: join.decimal for join, side in joins for column in side.columns if join.decimal},
        id_columns=pipeline.data.id_columns(),
        side_keys=[side.key for side in sides],
        clock=StateClock(source.time, source.time_format, source.timezone, newest.day),
        state_origin=state_fingerprint(newest, data, sides),
        trained=origin.saved.seen,
        holdout=origin.holdout,
        precision=settings.precision,
        pieces=starts,
        sparse=stored if origin.saved.sparse else {},
        program=program,
        checksums=checksums,
    )
    if retrieval := pipeline.retrieval:
        user = retrieval.user if retrieval.exclude_seen else None
        record.retrieval = RetrievalRecord(user=user, index=retrieval.index, decimal=source.decimal)
        for name, content in item_files(_as_it_will_be_read(files, record), origin):
            write(name, content)
        record.checksums = checksums
    return _as_it_will_be_read(files, record)


def _as_it_will_be_read(files: ExportFiles, record: ExportRecord) -> Export:
    return Export(files, ExportRecord.decode(record.encode(), "The export's record"))


def _with_layouts(data: DataPipeline, saved: Checkpoint) -> dict[str, Any]:
    """The features, with each ZCH table in the shape that the checkpoint has, whatever the pipeline says by now."""
    portable = data.to_dict()
    for table, own in saved.maps.items():
        shape = {"size": own.layout.rows, "buckets": own.layout.buckets, "max_load": 1}
        for name in (name for name in data.features if data.table_of(name) == table):
            if (spec := data.features[name].zch) and spec.layout != own.layout:
                portable["features"][name]["zch"] = shape
    return portable
