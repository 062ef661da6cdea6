"""A fit: its codebooks, and every item that they have coded. Items are only ever added."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.semantic.collisions import ordinals, reassigned
from trainer.semantic.inputs import Items
from trainer.semantic.quantizer import Coded, Quantizer


@dataclass(frozen=True)
class Assigned:
    quantizer: Quantizer
    ids: pa.Array
    nearest: np.ndarray
    """[items, levels], as the codebooks gave them."""
    codes: np.ndarray
    """The same, after any reassignment."""

    @classmethod
    def empty(cls, quantizer: Quantizer) -> "Assigned":
        none = np.empty((0, len(quantizer.sizes)), np.int32)
        return cls(quantizer, pa.array([], pa.string()), none, none)

    @cached_property
    def ordinals(self) -> np.ndarray:
        return ordinals(self.codes)

    def places(self, ids: pa.Array) -> np.ndarray:
        """-1 for one that it lacks."""
        return np.asarray(pc.index_in(ids, self.ids).fill_null(-1).to_numpy())

    def extended(self, items: Items, coded: Coded, reassign: bool) -> "Assigned":
        """With those of `items` that it lacks. Where they collide, the one that the codes describe best comes first."""
        new = pc.sort_indices(items.ids).to_numpy()
        new = new[self.places(items.ids)[new] < 0]
        new = new[np.argsort(coded.errors[new, -1], kind="stable")]
        codes, known = np.concatenate([self.codes, coded.codes[new]]), len(self.ids)

        def remoteness(rows: np.ndarray) -> np.ndarray:
            return self.quantizer.last_remoteness(items.vectors[new[rows - known]], codes[rows])

        return replace(
            self,
            ids=pa.concat_arrays([self.ids, items.ids.take(new)]),
            nearest=np.concatenate([self.nearest, coded.codes[new]]),
            codes=reassigned(codes, known, self.quantizer.sizes[-1], remoteness) if reassign else codes,
        )
