"""A checkpoint's files, for trainers and embedding servers alike."""

from collections.abc import Callable
from functools import partial

import safetensors
import safetensors.torch
from torch import Tensor

from features.errors import RecmillError
from features.locations import Location

Saver = Callable[[Location, str], Callable[[], None]]
"""Has another process begin a file of this name in this folder. Gives what to call to wait for it."""


def read_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    file = folder / f"{name}.safetensors"
    try:
        return safetensors.torch.load(file.retrying(file.read))
    except (OSError, safetensors.SafetensorError) as error:
        raise RecmillError(f"Cannot read the checkpoint {file}: {error}. Restore it, or add --restart.") from None


def write_tensors(folder: Location, name: str, tensors: dict[str, Tensor]) -> None:
    folder.retrying(partial((folder / f"{name}.safetensors").write, safetensors.torch.save(tensors)))
