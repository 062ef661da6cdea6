"""Writes an export's files, each as soon as it is made."""

import zlib
from typing import Any

import safetensors.torch
import torch

from features.errors import RecmillError
from features.pipeline import DataPipeline
from features.zch.layout import Layout
from trainer.embeddings.table import scoring_map
from trainer.export.origin import Origin
from trainer.export.program import program_of
from trainer.export.state import state_files, state_origin
from trainer.export.tables import encoded, piece_starts, runs_of_rows
from trainer.loop.checkpoint import read_table, read_tensors
from trainer.loop.checkpoint_records import Checkpoint
from trainer.loop.course import new_model
from trainer.models.base import Inputs, RankingModel, input_names
from trainer.serving.dense import PROGRAM, WEIGHTS, this_machine
from trainer.serving.past import Clock
from trainer.serving.precision import RowFormat
from trainer.serving.stored import DenseProgram, Export, ExportRecord, Files, piece_file
from trainer.serving_settings import ExportSpec


def trained_model(origin: Origin) -> RankingModel:
    model = new_model(origin.pipeline)
    model.load_state_dict(read_tensors(origin.folder, "dense"))
    return model.eval()


def write_export(files: Files, origin: Origin, settings: ExportSpec) -> Export:
    """All but the record, which the caller writes once the rest has passed its check."""
    pipeline, newest, model, checksums = origin.pipeline, origin.newest, trained_model(origin), {}
    data, source, program = pipeline.data, pipeline.data.source, None

    def write(name: str, content: bytes) -> None:
        files.write(name, content)
        checksums[name] = zlib.crc32(content)

    write(WEIGHTS, safetensors.torch.save(model.state_dict()))
    if settings.dense != "module":
        compiled = settings.dense == "aot"
        write(PROGRAM, program_of(model, Inputs(*map(len, input_names(data))), compiled))
        program = DenseProgram(compiled=compiled, made_for=this_machine(compiled))

    form, starts = RowFormat(settings.precision, model.table_dim), {}
    for name, height in data.heights().items():
        head, pieces = read_table(origin.folder, origin.saved, name)
        mapped = origin.saved.maps.get(name)
        layout = mapped.layout if mapped else Layout(height, 1)
        starts[name] = piece_starts(layout, form.dim)
        for row, rows in zip(starts[name], runs_of_rows(pieces, [*starts[name], layout.rows], form.dim), strict=True):
            if (weight := encoded(rows, form)) is None:
                raise RecmillError(f"Table {name} has values too large for {form.precision}. Export it as fp32.")
            tensors, own = {"weight": weight}, slice(row, row + len(rows))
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
        label=pipeline.label,
        inputs=newest.inputs_like(pipeline.model_inputs),
        model=pipeline.model.type,
        options=model.config.model_dump(),
        null_values={column: spellings for column, spellings in null_values.items() if spellings},
        decimals={column: join.decimal for join, side in joins for column in side.columns if join.decimal},
        side_keys=[side.key for side in sides],
        clock=Clock(source.time, source.time_format, source.timezone, newest.day),
        state_origin=state_origin(newest, data, sides),
        trained=origin.saved.seen,
        holdout=origin.holdout,
        precision=settings.precision,
        pieces=starts,
        program=program,
        checksums=checksums,
    )
    return Export(files, ExportRecord.decode(record.encode(), "The export's record"))


def _with_layouts(data: DataPipeline, saved: Checkpoint) -> dict[str, Any]:
    """The features, with each ZCH table in the shape that the checkpoint has, whatever the pipeline says by now."""
    portable = data.portable()
    for table, own in saved.maps.items():
        shape = {"size": own.layout.rows, "buckets": own.layout.buckets, "max_load": 1}
        for name in (name for name in data.features if data.table_of(name) == table):
            if (spec := data.features[name].zch) and spec.layout != own.layout:
                portable["features"][name]["zch"] = shape
    return portable
