"""The dense part as a program of torch.export, or as native code from AOTInductor."""

import io
import tempfile
from pathlib import Path

import torch

from features.runtime.errors import RecmillError
from trainer.batch.input_layout import MAX_SCORING_ROWS
from trainer.models.base import ModelWithEncoder, RankingModel
from trainer.serving.weights.dense import DENSE_PROGRAM_FILE


def program_of(model: RankingModel, compiled: bool) -> bytes:
    """For batches of any size, on a CPU."""
    layout = model.front.layout
    example = torch.zeros(64, len(layout.row_slot_names), model.table_dim), torch.zeros(64, layout.number_count)
    rows = torch.export.Dim("rows", min=1, max=MAX_SCORING_ROWS)
    try:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            program = torch.export.export(
                ModelWithEncoder(model).eval(), example, dynamic_shapes=({0: rows}, {0: rows})
            )
            if not compiled:
                torch.export.save(program, content := io.BytesIO())
                return content.getvalue()
            from torch._inductor import aoti_compile_and_package

            return Path(
                aoti_compile_and_package(program, package_path=str(Path(folder, DENSE_PROGRAM_FILE)))
            ).read_bytes()
    except Exception as error:
        tool, needs = ("AOTInductor", " It needs a C++ compiler, such as g++.") if compiled else ("torch.export", "")
        raise RecmillError(
            f"{tool} failed: {str(error).strip().splitlines()[0]}.{needs} Or leave export.dense out."
        ) from error
