"""Which tokens see which, and the relative bias between them. This needs torch alone."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

TIME_BUCKETS, BUCKET_WIDTH = 129, 0.301
"""A gap of `t` seconds is in bucket `floor(ln(t) / BUCKET_WIDTH)`."""
BUCKET_EDGES = (0, *(math.ceil(math.exp(BUCKET_WIDTH * bucket)) for bucket in range(1, TIME_BUCKETS)), 2**63 - 1)
"""The least gap of each bucket, and an end that no gap reaches."""


@dataclass(frozen=True, eq=False)
class AttentionMask:
    """A sequence is its contextual tokens, its history and its candidates, in that order.

    Every token sees itself. One of the history also sees those before it. A contextual token and a candidate see all
    but the candidates, each of which stands at the place just after the history.
    """

    lengths: Tensor
    """[sequences], on the CPU."""
    candidates: Tensor
    """Likewise."""
    contextual: int = 0
    window: int = 0
    """Unless 0, history and candidates see only the last so many places, their own among them, and the `first`."""
    first: int = 0

    @property
    def always_seen(self) -> int:
        return max(self.first, self.contextual)

    @cached_property
    def offsets(self) -> Tensor:
        return torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))

    @cached_property
    def owners(self) -> Tensor:
        """Each token's sequence."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def numbers(self) -> Tensor:
        """Each token's, within its sequence."""
        return torch.arange(len(self.owners)) - self.offsets[self.owners]

    @cached_property
    def ends(self) -> Tensor:
        """For each token, where its sequence's history ends."""
        return (self.lengths - self.candidates)[self.owners]

    @cached_property
    def places(self) -> Tensor:
        return torch.minimum(self.numbers, self.ends)


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """`by_place[j - i + longest - 1] + by_time[bucket(|asked[i] - times[j]|)]`, for token i's view of j in any head."""

    by_place: Tensor
    """[2 * longest - 1]"""
    by_time: Tensor
    """[TIME_BUCKETS]"""
    times: Tensor
    """[tokens], in whole seconds."""
    asked: Tensor
    """[tokens]. The time of the event that each is to predict."""
