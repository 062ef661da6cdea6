"""`train.compile` and `train.tf32`: two ways to speed up the dense model, which apply only within a training step."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from features.runtime.errors import RecmillError
from trainer.models.base import DenseModel
from trainer.models.retrieval.base import RetrievalModel
from trainer.models.sequential.hstu_layers import ProductionLayer, ResearchLayer
from trainer.models.sequential.sasrec import SASRecBlock

INDUCTOR_OPTIONS = {"fallback_random": True}
"""Dropout draws from torch's generator and not from Inductor's, so it drops the same values as without compiling."""


class CompiledMethods:
    """The model's heavy methods under `torch.compile`.

    They replace the plain methods only within `in_use`, and no module is wrapped. So the names of the weights stay the
    same, and evaluation, checkpoints and exports never see compiled code.
    """

    def __init__(self, model: DenseModel) -> None:
        # The sizes of a timeline's tensors change with every batch.
        dynamic = True if model.sequencer else None
        self._methods = [
            (module, name, torch.compile(getattr(module, name), dynamic=dynamic, options=dict(INDUCTOR_OPTIONS)))
            for module, name in _methods_to_compile(model)
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Returns a context in which the model runs its compiled methods."""
        for module, name, method in self._methods:
            setattr(module, name, method)
        try:
            # Pareto task weights take several gradients of one forward pass, so none may overwrite its buffers.
            with torch._functorch.config.patch(donated_buffer=False):
                yield
        finally:
            for module, name, _ in self._methods:
                delattr(module, name)


def _methods_to_compile(model: DenseModel) -> list[tuple[nn.Module, str]]:
    """Around a timeline's layers, indices are computed on the host from the batch's lengths. That stays uncompiled."""
    if model.sequencer:
        layer_types = (ProductionLayer, ResearchLayer, SASRecBlock)
        return [(module, "forward") for module in model.modules() if isinstance(module, layer_types)]
    names = ["encode_users", "encode_items", "score_pairs"] if isinstance(model, RetrievalModel) else ["losses"]
    return [(model.front, "forward"), *((model, name) for name in names)]


def require_compiler(model: DenseModel, device: torch.device, compiles: bool) -> None:
    """Raises if training would need a C or C++ compiler that is missing. `compiles` is `train.compile`."""
    has_triton_kernels = any(isinstance(module, ProductionLayer | ResearchLayer) for module in model.modules())
    if device.type == "cuda" and (compiles or has_triton_kernels):
        if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
            user = "train.compile" if compiles else "HSTU's attention"
            raise RecmillError(f"On a GPU, {user} uses Triton, which needs a C compiler. Install gcc, or set CC.")
    elif compiles and not shutil.which(os.environ.get("CXX", "g++")):
        raise RecmillError("On a CPU, train.compile needs a C++ compiler. Install g++, or set CXX.")


@contextmanager
def tf32_matmul(enabled: bool) -> Iterator[None]:
    """Allows or forbids TF32 in a GPU's float32 matrix products, and restores the process's setting afterwards."""
    matmul = torch.backends.cuda.matmul
    # torch has an old and a new form of this setting, and raises if they disagree. Writing the old one sets both.
    before = matmul.fp32_precision
    matmul.allow_tf32 = enabled
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before
