"""Vectors from a file, which a table's rows start with."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from features.columns.column import Column
from features.columns.ragged import Ragged, is_list
from features.io.locations import Location
from features.io.reader import require_column
from features.operators.base import Feature
from features.operators.encoding import OOV_ROW
from features.runtime.errors import RecmillError, excerpt
from trainer.config.sections.train import VectorFile


@dataclass(frozen=True)
class Preloaded:
    ids: np.ndarray
    """In order: the keys of a ZCH table, or the rows of any other."""
    vectors: np.ndarray

    @classmethod
    def read(cls, file: VectorFile, feature: Feature, dim: int, setting: str) -> "Preloaded":
        location = Location.of(file.path)
        try:
            table = pq.read_table(location.path, filesystem=location.filesystem)
            ids, vectors = (
                Column.of(table, require_column(name, table.column_names, setting)) for name in (file.id, file.vector)
            )
            cells, text = Ragged.of(vectors.array), ids.id()
            if not is_list(vectors.array.type) or (cells.lengths != dim).any():
                raise RecmillError(
                    f"every {file.vector} must be a list of {dim} numbers, which is model.embedding_dim."
                )
            values = cells.values.cast(pa.float32()).to_numpy(zero_copy_only=False).reshape(-1, dim)
            if text.null_count or not np.isfinite(values).all():
                raise RecmillError("an id is missing, or a vector holds something other than finite numbers.")
            if not feature.discrete:
                raise RecmillError("the table is one of bucketed numbers, which have no ids.")
            found = feature.encode(Ragged.of(text), ids).to_numpy()
        except (OSError, pa.ArrowException, RecmillError) as error:
            raise RecmillError(f"{setting}: {location}: {error}") from None
        order = np.argsort(found)
        order = order[found[order] != OOV_ROW] if feature.has_vocabulary else order
        if len(twice := np.flatnonzero(np.diff(found[order]) == 0)):
            first, second = (excerpt(text[order[twice[0] + n]].as_py()) for n in (0, 1))
            raise RecmillError(f"{setting}: {location} has vectors for {first} and {second}, which share a row.")
        return cls(found[order], values[order])
