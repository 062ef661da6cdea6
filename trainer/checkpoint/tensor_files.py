"""Reads and writes a checkpoint's safetensors files, each of which holds a checksum of its tensors.

The files are `dense`, `optimizer`, and `table-NAME` for each table. A table's file has its ZCH keys, and also its
vectors if they fit in one piece. A larger table's vectors are in one `table-NAME.ROW.COLUMN` file for each piece.
"""

import json
import zlib
from collections.abc import Mapping
from functools import partial

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.errors import RecmillError
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.embeddings.blocks import Block
from trainer.embeddings.storage.shards import SavedPiece

CHECKSUM_KEY = "recmill.crc32"


def read_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """Returns the tensors of the file `name`, which has no extension, or raises if it is missing or damaged."""
    file = folder / f"{name}.safetensors"
    try:
        content = file.retrying(file.read)
        tensors = safetensors.torch.load(content)
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable_checkpoint(file, error) from None
    # safetensors gives metadata only from a local path. Its header is JSON, after eight bytes with its length.
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__")
    if metadata and metadata.get(CHECKSUM_KEY) != _checksum(tensors):  # release 0.1.0 wrote no metadata
        raise unreadable_checkpoint(file, "it is damaged, as its checksum is wrong")
    return tensors


def write_tensors(folder: Location, name: str, tensors: dict[str, Tensor]) -> None:
    """Writes the file that `read_tensors` reads."""
    folder.retrying(partial((folder / f"{name}.safetensors").write, _encode(tensors)))


def replace_tensors(folder: Location, name: str, tensors: dict[str, Tensor]) -> None:
    """Replaces a file in one step, so that a reader sees either the old or the new one, each with its checksum."""
    (folder / f"{name}.safetensors").replace(_encode(tensors))


def piece_name(table: str, block: Block) -> str:
    """Returns the name of a piece's file, for a table that has several pieces."""
    return f"table-{table}.{block.row}.{block.column}"


def read_table(folder: Location, record: Checkpoint, table: str) -> tuple[dict[str, Tensor], list[SavedPiece]]:
    """Returns the tensors of the table's main file, and its pieces, each with a function that reads it."""
    blocks = record.pieces[table]
    main_file = read_tensors(folder, f"table-{table}") if table in record.maps or len(blocks) == 1 else {}
    if len(blocks) == 1:
        return main_file, [(blocks[0], lambda: main_file)]
    return main_file, [(block, partial(read_tensors, folder, piece_name(table, block))) for block in blocks]


def unreadable_checkpoint(file: Location, reason: Exception | str) -> RecmillError:
    """Returns the error for a checkpoint's file that cannot be read, with the ways to go on."""
    return RecmillError(
        f"Cannot read the checkpoint {file}: {reason}. Restore it, or add --restart. To go on from the checkpoint "
        f"before, delete each _checkpoint-*.json in {file.parent.parent} that names {file.parent.name}."
    )


def _encode(tensors: dict[str, Tensor]) -> bytes:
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
