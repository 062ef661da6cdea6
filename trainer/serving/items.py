"""What a retrieval model's export holds beside its towers: the items, their vectors, and who has seen which."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from features.columns.hashing import KeyIndex
from features.columns.ragged import as_array
from features.runtime.errors import RecmillError
from trainer.serving.stored import Export

ITEMS, VECTORS, INDEX, SEEN = "items.parquet", "items.safetensors", "index.faiss", "seen.safetensors"


@dataclass(frozen=True)
class Seen:
    """Pairs of a user's key and an item's place in the catalogue, by user."""

    users: np.ndarray
    places: np.ndarray

    def of(self, users: np.ndarray) -> list[np.ndarray]:
        starts, stops = (np.searchsorted(self.users, users, side) for side in ("left", "right"))
        return [self.places[start:stop] for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True)
class Items:
    rows: pa.Table
    """Each one's id as text, and then any raw columns that only events tell of it."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def ids(self) -> pa.Array:
        return as_array(self.rows.column(0))

    @cached_property
    def index(self) -> KeyIndex:
        return KeyIndex.of(self.ids)


def ranks_only(export: Export) -> RecmillError:
    return RecmillError(
        f"This {export.model.name} model ranks the items that it is given, and has none of its own. That takes a "
        "retrieval model: dssm, dat, mind or tdm."
    )


def item_vectors(export: Export) -> tuple[str, pa.Array, np.ndarray]:
    """The name of the ids' column, the ids, and their vectors."""
    if not export.record.retrieval:
        raise ranks_only(export)
    items = Items(export.table(ITEMS))
    return items.rows.column_names[0], items.ids, export.tensors(VECTORS)["vectors"]
