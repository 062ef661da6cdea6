"""One timeline's events as the tensors that a model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from features.columns.times import SECOND
from trainer.batch.timelines.sequences import TimelineBatch


@dataclass(frozen=True)
class TimelineTensors:
    """Jagged sequences of events, oldest first, and their rows in the order of the sequences.

    The first four tensors are on the model's device. The last three stay on the CPU, so that a model can work out its
    indices from them without waiting for the device.
    """

    vectors: Tensor
    """[events, fields, dim]"""
    numbers: Tensor
    """[events, numbers]"""
    times: Tensor
    """[events], in seconds."""
    now: Tensor
    """[rows], in seconds."""
    lengths: Tensor
    """[sequences]: how many events each has."""
    owners: Tensor
    """[rows]: the index of each row's sequence."""
    unseen: Tensor
    """[rows]: how many events at the end of its sequence come after the row, and must be hidden from it."""

    @classmethod
    def of(cls, batch: TimelineBatch, to_device: Callable[[np.ndarray], Tensor]) -> "TimelineTensors":
        """All but the embeddings, which `with_embeddings` adds after the lookup."""
        return cls(
            vectors=torch.empty(0),
            numbers=to_device(batch.values.dense),
            times=to_device(batch.times // SECOND),
            now=to_device(batch.now // SECOND),
            lengths=torch.from_numpy(batch.lengths),
            owners=torch.from_numpy(batch.owners),
            unseen=torch.from_numpy(batch.unseen),
        )

    def holding(self, fields: Sequence[Tensor]) -> "TimelineTensors":
        """`fields` has [events, dim] for each id feature of the timeline."""
        return replace(self, vectors=torch.stack(list(fields), 1))

    @property
    def rows(self) -> Tensor:
        """[sequences]: how many rows each has."""
        return torch.bincount(self.owners, minlength=len(self.lengths))

    def cut(self, start: int, stop: int) -> tuple[slice, "TimelineTensors"]:
        """Returns the rows of the sequences `start:stop`, and those sequences alone."""
        row_counts = self.rows
        rows = slice(int(row_counts[:start].sum()), int(row_counts[:stop].sum()))
        events = slice(int(self.lengths[:start].sum()), int(self.lengths[:stop].sum()))
        return rows, TimelineTensors(
            vectors=self.vectors[events],
            numbers=self.numbers[events],
            times=self.times[events],
            now=self.now[rows],
            lengths=self.lengths[start:stop],
            owners=self.owners[rows] - start,
            unseen=self.unseen[rows],
        )
