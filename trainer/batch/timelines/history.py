"""What a model is given of a timeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from features.columns.times import SECOND
from trainer.batch.timelines.sequences import Events
from trainer.batch.uploads import upload


@dataclass(frozen=True)
class History:
    """Sequences end to end, oldest event first, and their rows in the same order. Counts are on the CPU."""

    vectors: Tensor
    """[events, fields, dim]"""
    numbers: Tensor
    """[events, numbers]"""
    times: Tensor
    """[events], in seconds."""
    now: Tensor
    """[rows], likewise."""
    lengths: Tensor
    """[sequences]"""
    owners: Tensor
    """[rows]"""
    unseen: Tensor
    """[rows]. How many of its sequence's last events come after each."""

    @classmethod
    def of(cls, events: Events, to_device: Callable[[np.ndarray], Tensor]) -> "History":
        """Without its vectors."""
        there = map(to_device, (events.values.dense, events.times // SECOND, events.now // SECOND))
        return cls(torch.empty(0), *there, *map(torch.from_numpy, (events.lengths, events.owners, events.unseen)))

    def holding(self, fields: Sequence[Tensor]) -> "History":
        return replace(self, vectors=torch.stack(list(fields), 1))

    @property
    def rows(self) -> Tensor:
        """How many each sequence has."""
        return torch.bincount(self.owners, minlength=len(self.lengths))

    def cut(self, first: int, stop: int) -> tuple[slice, "History"]:
        """The rows of those sequences, and what it has of them."""
        events, rows = (slice(int(own[:first].sum()), int(own[:stop].sum())) for own in (self.lengths, self.rows))
        vectors, numbers, times = (own[events] for own in (self.vectors, self.numbers, self.times))
        lengths, owners = self.lengths[first:stop], self.owners[rows] - first
        return rows, History(vectors, numbers, times, self.now[rows], lengths, owners, self.unseen[rows])


class Weave:
    """Lays parts together sequence by sequence. Each part has so many tokens of each sequence, end to end."""

    def __init__(self, device: torch.device, *counts: Tensor) -> None:
        self.lengths = torch.stack(counts).sum(0)
        order = torch.cat([torch.repeat_interleave(own) for own in counts]).argsort(stable=True)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
        self._order = upload(order, device)
        self.places = upload(places, device).split([int(lengths.sum()) for lengths in counts])
        """Where each part's tokens have gone."""

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts).index_select(0, self._order)
