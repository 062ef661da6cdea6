"""The dense part of an export: the model's own module, or the program that torch.export or AOTInductor made of it."""

import io
import platform
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.models.base import RankingModel, Whole
from trainer.models.building import build_model
from trainer.serving.stored import Export

DENSE_WEIGHTS_FILE, DENSE_PROGRAM_FILE = "dense.safetensors", "dense.pt2"
DenseForward = Callable[[Tensor, Tensor], Tensor]


def program_target(compiled: bool) -> str:
    """All that a program depends on. Compiled code would crash a processor that lacks its instructions."""
    machine = f" on {platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__}{machine * compiled}"


def build_dense_module(export: Export) -> RankingModel:
    """Without its weights."""
    with torch.random.fork_rng([]):
        return build_model(export.model, export.tasks, export.features).eval()


def weight_bytes(module: RankingModel) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def dense_with_weights(module: RankingModel, weights: Mapping[str, np.ndarray], device: torch.device) -> DenseForward:
    module.load_state_dict({name: torch.from_numpy(own) for name, own in weights.items()})
    return Whole(module).to(device).requires_grad_(False)


def load_dense(export: Export, module: RankingModel, device: torch.device) -> tuple[DenseForward, str | None]:
    """With the reason, if the export has a program that cannot be used here."""
    whole, program = dense_with_weights(module, export.tensors(DENSE_WEIGHTS_FILE), device), export.record.program
    if program is None:
        return whole, None
    here = program_target(program.compiled) if device.type == "cpu" else str(device)
    if program.made_for == here:
        try:
            return _program(export.read(DENSE_PROGRAM_FILE), program.compiled), None
        except RecmillError:
            raise
        except Exception as error:  # a missing shared library, say
            here = f"a machine where it does not load ({str(error).strip().splitlines()[0]})"
    return whole, f"the dense program is for {program.made_for}, and this is {here}. The plain module runs instead."


def _program(content: bytes, compiled: bool) -> DenseForward:
    if not compiled:
        return torch.export.load(io.BytesIO(content)).module()
    from torch._inductor import aoti_load_package

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, DENSE_PROGRAM_FILE).write_bytes(content)
        return aoti_load_package(str(Path(folder, DENSE_PROGRAM_FILE)))
