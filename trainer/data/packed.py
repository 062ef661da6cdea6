"""A batch in the form that the tables' kernel takes, so that a step costs the same few calls for any features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from features.ragged import offsets_of
from trainer.examples import Bags, Examples


@dataclass(frozen=True)
class Packed:
    """The bags of `Examples` end to end: all rows of the first field, then all of the second."""

    fields: list[str]
    ids: np.ndarray
    offsets: np.ndarray
    """[fields * rows + 1]"""
    weights: np.ndarray | None
    """If any field has them. Those of the other fields are 1."""
    dense: np.ndarray

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def bounds(self) -> np.ndarray:
        """Where each field's ids begin, and where the last one's end."""
        return self.offsets[np.arange(len(self.fields) + 1) * len(self)]

    @property
    def lengths(self) -> np.ndarray:
        """[fields, rows]"""
        return np.diff(self.offsets).reshape(len(self.fields), len(self))

    def examples(self) -> Examples:
        every, rows = Bags(self.ids, self.offsets, self.weights), len(self)
        return Examples({name: every[n * rows : (n + 1) * rows] for n, name in enumerate(self.fields)}, self.dense)

    def share(self, own: slice, size: int) -> "Packed":
        """Those rows, and then empty ones up to `size`."""
        if own.stop - own.start == size == len(self):
            return self
        lengths, dense = (
            np.zeros((len(self.fields), size), np.int64),
            np.zeros_like(self.dense, shape=(size, self.dense.shape[1])),
        )
        lengths[:, : own.stop - own.start], dense[: own.stop - own.start] = self.lengths[:, own], self.dense[own]
        firsts = np.arange(len(self.fields)) * len(self)
        spans = list(map(slice, self.offsets[firsts + own.start], self.offsets[firsts + own.stop]))
        return self._of([(self, span) for span in spans], lengths, dense)

    @classmethod
    def joined(cls, parts: Sequence["Packed"]) -> "Packed":
        if len(parts) == 1:
            return parts[0]
        bounds = [part.bounds for part in parts]
        spans = [
            (part, slice(own[field], own[field + 1]))
            for field in range(len(parts[0].fields))
            for part, own in zip(parts, bounds, strict=True)
        ]
        return parts[0]._of(
            spans, np.hstack([part.lengths for part in parts]), np.vstack([part.dense for part in parts])
        )

    def _of(self, spans: list[tuple["Packed", slice]], lengths: np.ndarray, dense: np.ndarray) -> "Packed":
        ids = np.concatenate([self.ids[:0], *(part.ids[span] for part, span in spans)])
        weights = [part.weights[span] for part, span in spans if part.weights is not None]
        return Packed(
            self.fields, ids, offsets_of(lengths.ravel()), np.concatenate(weights) if weights else None, dense
        )
