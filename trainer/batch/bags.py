"""The ids that a batch's rows have for one feature, as a jagged array."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from features.columns.ragged import lengths_to_offsets


@dataclass(frozen=True)
class Bags:
    """A bag of ids for each row, as `torch.nn.EmbeddingBag` takes them.

    Row `i` holds `ids[offsets[i]:offsets[i + 1]]`. Its embedding is the sum of those ids' vectors, each times its entry
    of `weights`, if there are weights.
    """

    ids: np.ndarray
    offsets: np.ndarray
    """[rows + 1]"""
    weights: np.ndarray | None = None
    steps: np.ndarray | None = None
    """For a sequence feature that is read step by step, the step of each id. The newest step is 0."""

    @classmethod
    def concat(cls, parts: Sequence["Bags"]) -> "Bags":
        """Concatenates the parts' rows. If one part has weights, or steps, then all parts must have them."""
        starts = lengths_to_offsets(np.array([len(part.ids) for part in parts]))
        offsets = [part.offsets[:-1] + start for part, start in zip(parts, starts, strict=False)]
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([*offsets, starts[-1:]]),
            concatenate_optional([part.weights for part in parts]),
            concatenate_optional([part.steps for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Bags":
        offsets = self.offsets[rows.start : rows.stop + 1]
        return self.regroup(slice(offsets[0], offsets[-1]), offsets - offsets[0])

    def regroup(self, indices: slice | np.ndarray, offsets: np.ndarray) -> "Bags":
        """`ids[indices]` with their weights and steps, divided into new bags by `offsets`."""
        weights = None if self.weights is None else self.weights[indices]
        steps = None if self.steps is None else self.steps[indices]
        return Bags(self.ids[indices], offsets, weights, steps)

    def take(self, row_indices: np.ndarray) -> "Bags":
        """Returns the bags of the given rows, in the given order."""
        starts = self.offsets[row_indices]
        lengths = self.offsets[row_indices + 1] - starts
        offsets = lengths_to_offsets(lengths)
        return self.regroup(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths), offsets)

    def padded(self, size: int) -> "Bags":
        """Returns these bags followed by empty bags, `size` in all."""
        return self.regroup(slice(None), np.append(self.offsets, np.full(size - len(self), self.offsets[-1])))


def concatenate_optional(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Concatenates the arrays that are not None. Returns None if there are none."""
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
