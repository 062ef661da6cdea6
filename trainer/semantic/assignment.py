"""The codes that a quantizer has given to items so far. Items are only ever added, so their codes never change."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.semantic.collisions import collision_ordinals, reassign_collisions
from trainer.semantic.inputs import ItemVectors
from trainer.semantic.quantizer import QuantizedVectors, ResidualQuantizer


@dataclass(frozen=True)
class CodeAssignment:
    """A quantizer, and the items that it has coded, in the order that decides their ordinals."""

    quantizer: ResidualQuantizer
    ids: pa.Array
    nearest_codes: np.ndarray
    """[items, levels], as the quantizer gave them."""
    codes: np.ndarray
    """[items, levels], after colliding items have been given another last code, if that is asked for."""

    @classmethod
    def empty(cls, quantizer: ResidualQuantizer) -> "CodeAssignment":
        """An assignment without any items."""
        no_codes = np.empty((0, len(quantizer.sizes)), np.int32)
        return cls(quantizer, pa.array([], pa.string()), no_codes, no_codes)

    @cached_property
    def ordinals(self) -> np.ndarray:
        """For each item, how many earlier items have the same codes."""
        return collision_ordinals(self.codes)

    def rows_of(self, ids: pa.Array) -> np.ndarray:
        """Returns each id's row index in this assignment, or -1 for an id that has no codes yet."""
        return np.asarray(pc.index_in(ids, self.ids).fill_null(-1).to_numpy())

    def with_new_items(self, items: ItemVectors, quantized: QuantizedVectors, reassign: bool) -> "CodeAssignment":
        """Returns a copy with the `items` that have no codes yet appended. `quantized` has a row for each of `items`.

        New items are ordered by quantization error, so in a collision the item with the smallest error keeps its codes.
        """
        by_id = pc.sort_indices(items.ids).to_numpy()
        new_rows = by_id[self.rows_of(items.ids)[by_id] < 0]
        new_rows = new_rows[np.argsort(quantized.errors[new_rows, -1], kind="stable")]
        codes = np.concatenate([self.codes, quantized.codes[new_rows]])
        old_count = len(self.ids)

        def distances(row_indices: np.ndarray) -> np.ndarray:
            return self.quantizer.last_level_distances(
                items.vectors[new_rows[row_indices - old_count]], codes[row_indices]
            )

        return replace(
            self,
            ids=pa.concat_arrays([self.ids, items.ids.take(new_rows)]),
            nearest_codes=np.concatenate([self.nearest_codes, quantized.codes[new_rows]]),
            codes=reassign_collisions(codes, old_count, self.quantizer.sizes[-1], distances) if reassign else codes,
        )
