"""A checkpoint's files, for trainers and embedding servers alike."""

import json
import zlib
from collections.abc import Callable, Mapping
from functools import partial

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.errors import RecmillError

Saver = Callable[[Location, str], Callable[[], None]]
"""Has another process begin a file of this name in this folder. Gives what to call to wait for it."""
CHECKSUM_KEY = "recmill.crc32"


def read_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """A file without metadata is from before checkpoints had checksums, and is taken as it is."""
    file = folder / f"{name}.safetensors"
    try:
        content = file.retrying(file.read)
        tensors = safetensors.torch.load(content)
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable_checkpoint(file, error) from None
    # safetensors gives metadata only from a local path. Its header is JSON, after eight bytes with its length.
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__")
    if metadata and metadata.get(CHECKSUM_KEY) != _checksum(tensors):
        raise unreadable_checkpoint(file, "it is damaged, as its checksum is wrong")
    return tensors


def unreadable_checkpoint(file: Location, reason: Exception | str) -> RecmillError:
    return RecmillError(
        f"Cannot read the checkpoint {file}: {reason}. Restore it, or add --restart. To go on from the checkpoint "
        f"before, delete each _checkpoint-*.json in {file.parent.parent} that names {file.parent.name}."
    )


def encode_tensors(tensors: dict[str, Tensor]) -> bytes:
    """The checksum is within the file, so that replacing a file replaces its checksum at the same stroke."""
    return safetensors.torch.save(tensors, {CHECKSUM_KEY: _checksum(tensors)})


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            # A tensor of one element counts as contiguous whatever its stride, which `view` would refuse.
            flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write_tensors(folder: Location, name: str, tensors: dict[str, Tensor]) -> None:
    folder.retrying(partial((folder / f"{name}.safetensors").write, encode_tensors(tensors)))
