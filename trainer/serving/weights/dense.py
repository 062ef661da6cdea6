"""Loads the dense part of an export: the model's module, or the program that torch.export or AOTInductor made of it."""

import io
import platform
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.models.base import DenseModel, ModelWithEncoder
from trainer.models.building import build_model
from trainer.serving.stored.export import Export

DENSE_WEIGHTS_FILE = "dense.safetensors"
DENSE_PROGRAM_FILE = "dense.pt2"
DenseForward = Callable[[Tensor, Tensor], Tensor]
"""From embeddings [rows, slots, dim] and numbers [rows, numbers] to the outputs of all tasks [rows, outputs]."""


def program_target(compiled: bool) -> str:
    """Describes the environment that a program made on this machine needs.

    It names a compiled program's instruction set, since such code crashes on a processor that lacks the instructions.
    """
    if not compiled:
        return f"torch {torch.__version__}"
    return f"torch {torch.__version__} on {platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"


def build_dense_module(export: Export) -> DenseModel:
    """Returns the export's module with random weights, and leaves torch's random state as it was."""
    with torch.random.fork_rng([]):
        return build_model(export.model, export.tasks, export.features).eval()


def weight_bytes(module: DenseModel) -> int:
    """The size of a module's parameters and buffers."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def dense_with_weights(module: DenseModel, weights: Mapping[str, np.ndarray], device: torch.device) -> DenseForward:
    """Loads a state dict into `module`, moves it to `device`, and returns its forward function."""
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return ModelWithEncoder(module).to(device).requires_grad_(False)


def load_dense(export: Export, module: DenseModel, device: torch.device) -> tuple[DenseForward, str | None]:
    """Returns the export's program, or else the plain module, and a warning if it has a program that cannot run here.

    `module` gets the export's weights in either case.
    """
    plain_module = dense_with_weights(module, export.tensors(DENSE_WEIGHTS_FILE), device)
    program = export.record.program
    if program is None:
        return plain_module, None
    this_target = program_target(program.compiled) if device.type == "cpu" else str(device)
    if program.made_for == this_target:
        content = export.read(DENSE_PROGRAM_FILE)
        try:
            return _load_program(content, program.compiled), None
        except Exception as error:  # a missing shared library, say
            this_target = f"a machine where it does not load ({str(error).strip().splitlines()[0]})"
    return (
        plain_module,
        f"the compiled model is for {program.made_for}, and this is {this_target}. The plain module runs instead.",
    )


def _load_program(content: bytes, compiled: bool) -> DenseForward:
    if not compiled:
        return torch.export.load(io.BytesIO(content)).module()
    from torch._inductor import aoti_load_package

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, DENSE_PROGRAM_FILE).write_bytes(content)
        return aoti_load_package(str(Path(folder, DENSE_PROGRAM_FILE)))
