"""Saves and loads a fit (a quantizer and its items' codes) as safetensors.

docs/reference/stored-formats.md has the format.
"""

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
from features.store.versioned import Versioned
from trainer.semantic.assignment import CodeAssignment
from trainer.semantic.quantizer import ResidualQuantizer

METADATA_KEY = "recmill.semantic_ids"


class SemanticFitRecord(Versioned):
    """The metadata of a fit's file. `number` rises with each refit, and `settings` are those that decide codes."""

    number: int
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    replaces: str | None
    """The id of the fit whose table was at the output when this fit was made."""
    settings: dict[str, Any]
    normalize: bool
    normalize_residuals: bool
    id_column: str
    origin: str
    """The file or the model whose vectors it was fitted on."""
    checksum: int = 0


@dataclass(frozen=True)
class SemanticFit:
    """The content of a fit's file."""

    record: SemanticFitRecord
    assignment: CodeAssignment

    @classmethod
    def read(cls, file: Location) -> "SemanticFit":
        """Loads the file, and raises if it is damaged or of a newer format."""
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
        quantizer = ResidualQuantizer.from_tensors(tensors, record.normalize, record.normalize_residuals)
        return cls(record, CodeAssignment(quantizer, ids, tensors["items.nearest"], tensors["items.codes"]))

    def write(self, folder: Location) -> None:
        """Writes the fit's file in `folder`, replacing any existing file atomically."""
        assignment = self.assignment
        _, offsets_buffer, text_buffer = assignment.ids.cast(pa.large_string()).buffers()
        offsets = np.frombuffer(offsets_buffer, np.int64, len(assignment.ids) + 1)
        tensors: dict[str, np.ndarray] = {
            **assignment.quantizer.to_tensors(),
            "items.offsets": offsets,
            "items.text": np.frombuffer(text_buffer, np.uint8, offsets[-1]),
            "items.nearest": assignment.nearest_codes,
            "items.codes": assignment.codes,
        }
        record = self.record.model_copy(update={"checksum": _checksum(tensors)})
        content = safetensors.numpy.save(tensors, {METADATA_KEY: record.model_dump_json()})
        replace_file(fit_location(folder, record.number), content)


def fit_location(folder: Location, number: int) -> Location:
    """The file of the fit with this number."""
    return folder / f"fit-{number:06d}.safetensors"


def newest_fit_number(folder: Location) -> int:
    """The highest number of a fit in the folder, or 0 if there is none."""
    matches = (re.fullmatch(r"fit-(\d{6})\.safetensors", info.base_name) for info in folder.all_children())
    return last_file_number((int(match[1]) for match in matches if match), lambda number: fit_location(folder, number))


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return checksum


def replace_file(file: Location, content: bytes | pa.Buffer) -> None:
    """Writes a file and its folder, so that a reader sees the old content or the new, and never a part."""
    try:
        file.parent.make_folder()
        file.replace(content)
    except OSError as error:
        raise RecmillError(f"Cannot write {file}: {error}") from None
