"""A fit's file in the store. docs/semantic-ids.md describes the format."""

import json
import re
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
from pydantic import Field

from features.io.locations import Location, last_file_number
from features.runtime.errors import RecmillError
from features.store.manifest import Versioned
from trainer.semantic.assigned import Assigned
from trainer.semantic.quantizer import Quantizer

METADATA_KEY = "recmill.semantic_ids"


class SemanticFitRecord(Versioned):
    number: int
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    replaces: str | None
    """The fit whose table was at the output when this one was made."""
    settings: dict[str, Any]
    normalize: bool
    normalize_residuals: bool
    id_column: str
    origin: str
    """The file or the model whose vectors it was fitted on."""
    checksum: int = 0


@dataclass(frozen=True)
class SemanticFit:
    record: SemanticFitRecord
    assigned: Assigned

    @classmethod
    def read(cls, file: Location) -> "SemanticFit":
        content = file.retrying(file.read)
        try:
            tensors = safetensors.numpy.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            record = SemanticFitRecord.decode(header["__metadata__"][METADATA_KEY].encode(), file)
            if _checksum(tensors) != record.checksum:
                raise ValueError("its checksum is wrong")
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise RecmillError(f"{file} is damaged ({error}). Restore it from a copy, or add --refit.") from None
        offsets, text = (pa.py_buffer(tensors[f"items.{name}"]) for name in ("offsets", "text"))
        ids = pa.LargeStringArray.from_buffers(len(tensors["items.codes"]), offsets, text).cast(pa.string())
        quantizer = Quantizer.of(tensors, record.normalize, record.normalize_residuals)
        return cls(record, Assigned(quantizer, ids, tensors["items.nearest"], tensors["items.codes"]))

    def write(self, folder: Location) -> None:
        assigned = self.assigned
        _, offsets, text = assigned.ids.cast(pa.large_string()).buffers()
        edges = np.frombuffer(offsets, np.int64, len(assigned.ids) + 1)
        tensors = assigned.quantizer.tensors()
        tensors["items.offsets"], tensors["items.text"] = edges, np.frombuffer(text, np.uint8, edges[-1])
        tensors["items.nearest"], tensors["items.codes"] = assigned.nearest, assigned.codes
        record = self.record.model_copy(update={"checksum": _checksum(tensors)})
        content = safetensors.numpy.save(tensors, {METADATA_KEY: record.model_dump_json()})
        replace_file(fit_file(folder, record.number), content)


def fit_file(folder: Location, number: int) -> Location:
    return folder / f"fit-{number:06d}.safetensors"


def newest_fit_number(folder: Location) -> int:
    """0 if there is no fit."""
    names = (re.fullmatch(r"fit-(\d{6})\.safetensors", info.base_name) for info in folder.all_children())
    return last_file_number((int(name[1]) for name in names if name), lambda number: fit_file(folder, number))


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    found = 0
    for name in sorted(tensors):
        found = zlib.crc32(tensors[name].tobytes(), found)
    return found


def replace_file(file: Location, content: bytes | pa.Buffer) -> None:
    """A reader sees the old content or the new, and never a part."""
    try:
        file.parent.make_folder()
        file.replace(content)
    except OSError as error:
        raise RecmillError(f"Cannot write {file}: {error}") from None
