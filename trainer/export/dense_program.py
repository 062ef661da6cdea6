"""Exports the dense part of a model as a torch.export program, or as native code from AOTInductor."""

import io
import tempfile
from pathlib import Path

import torch

from features.runtime.errors import RecmillError
from trainer.batch.input_layout import MAX_SCORING_ROWS
from trainer.models.base import DenseModel, ModelWithEncoder
from trainer.serving.weights.dense import DENSE_PROGRAM_FILE


def export_dense_program(model: DenseModel, compiled: bool) -> bytes:
    """Returns the content of the program's file, for CPU batches of any size. `compiled` asks for native code."""
    layout = model.front.layout
    example = torch.zeros(64, len(layout.row_slot_names), model.table_dim), torch.zeros(64, layout.number_count)
    batch = torch.export.Dim("rows", min=1, max=MAX_SCORING_ROWS)
    try:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            program = torch.export.export(
                ModelWithEncoder(model).eval(), example, dynamic_shapes=({0: batch}, {0: batch})
            )
            if not compiled:
                content = io.BytesIO()
                torch.export.save(program, content)
                return content.getvalue()
            from torch._inductor import aoti_compile_and_package

            package = aoti_compile_and_package(program, package_path=str(Path(folder, DENSE_PROGRAM_FILE)))
            return Path(package).read_bytes()
    except Exception as error:
        tool, hint = ("AOTInductor", " It needs a C++ compiler, such as g++.") if compiled else ("torch.export", "")
        raise RecmillError(
            f"{tool} failed: {str(error).strip().splitlines()[0]}.{hint} Or leave export.dense out."
        ) from error
