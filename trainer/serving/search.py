"""Finds users' best items: by scoring all of them, by a beam down a tree, or through any other index."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from features.columns.arrays import fast_isin, split_by_group
from features.columns.ragged import concat_ranges, lengths_to_offsets
from trainer.models.retrieval.base import RetrievalModel
from trainer.models.retrieval.tdm import TDM

USERS_AT_A_TIME, SPARE, ROUNDING = 256, 8, 1e-4


@dataclass(frozen=True)
class Found:
    places: np.ndarray
    """[users, n], in the catalogue. -1 pads it."""
    scores: np.ndarray
    floors: np.ndarray
    """[users]. Looking for more would bring none that score over this."""


class Index(Protocol):
    def search(self, users: Tensor, count: int) -> Found: ...


@dataclass(frozen=True)
class Exhaustive:
    model: RetrievalModel
    items: Tensor

    def search(self, users: Tensor, count: int) -> Found:
        scores, places = users.new_zeros(len(users), 0), users.new_zeros(len(users), 0, dtype=torch.int64)
        size = max(1, self.model.pairs_at_a_time // len(users))
        for start in range(0, len(self.items), size):
            own = self.model.scores(users, self.items[start : start + size])
            own, within = own.topk(min(count, own.shape[1]), sorted=False)
            scores, places = torch.cat([scores, own], 1), torch.cat([places, within + start], 1)
            if scores.shape[1] > count:
                scores, best = scores.topk(count, sorted=False)
                places = places.gather(1, best)
        floors = scores.amin(1).cpu().numpy() if count < len(self.items) else np.full(len(users), -np.inf)
        return Found(places.cpu().numpy(), scores.cpu().numpy(), floors)


class Beam:
    """Keeps the best nodes of each level, and scores the items of the leaves that it reaches."""

    def __init__(self, model: TDM, items: Tensor, leaves: np.ndarray, width: int) -> None:
        self.model, self.items, self.width, depth = model, items, width, model.tree.depth
        self._members, self._sizes = np.argsort(leaves, kind="stable"), np.bincount(leaves, minlength=2**depth)
        self._starts, self._filled = (
            lengths_to_offsets(self._sizes),
            items.new_zeros(2 ** (depth + 1), dtype=torch.bool),
        )
        for up in range(depth + 1):
            self._filled[torch.from_numpy(np.flatnonzero(self._sizes) + 2**depth) >> up] = True

    def search(self, users: Tensor, count: int) -> Found:
        tree, nodes = self.model.tree, users.new_ones(len(users), 1, dtype=torch.int64)
        width = max(self.width, -(-count * int(np.count_nonzero(self._sizes)) // len(self.items)))
        for _ in range(tree.depth):
            nodes = torch.cat([2 * nodes, 2 * nodes + 1], 1)
            if nodes.shape[1] > width:
                scores = self._scores(users, tree.nodes.weight, nodes).masked_fill(~self._filled[nodes], -torch.inf)
                nodes = nodes.gather(1, scores.topk(width).indices)
        leaves = nodes.cpu().numpy() - 2**tree.depth
        sizes, totals = self._sizes[leaves].ravel(), self._sizes[leaves].sum(1)
        members = concat_ranges(self._starts[leaves].ravel(), sizes)
        places = np.full((len(users), totals.max()), -1)
        places[np.arange(places.shape[1]) < totals[:, None]] = self._members[members]
        scores = self._scores(users, self.items, torch.from_numpy(places).to(users.device))
        return Found(places, scores.cpu().numpy(), np.full(len(users), -np.inf))

    def _scores(self, users: Tensor, vectors: Tensor, chosen: Tensor) -> Tensor:
        size = max(1, self.model.pairs_at_a_time // len(users))
        return torch.cat([self.model.paired(users, vectors[own]) for own in chosen.split(size, 1)], 1)


class Searcher:
    """A user's answer does not depend on the users beside it. Items of equal score come in the catalogue's order."""

    def __init__(self, model: RetrievalModel, items: Tensor, index: Index | None = None) -> None:
        self.items, self.exhaustive = items, Exhaustive(model, items)
        self.index, self._exact = index or self.exhaustive, copy.deepcopy(model).double().eval()

    @torch.no_grad()
    def best(self, users: Tensor, k: int, excluded: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each user's places and scores, the best first: `k` of them, or all that are not `excluded`."""
        answers, k = dict[int, tuple[np.ndarray, np.ndarray]](), min(k, len(self.items))
        counts = 2 ** np.ceil(np.log2([k + len(own) + SPARE for own in excluded])).astype(np.int64)
        while left := [user for user in range(len(users)) if user not in answers]:
            for count, group in split_by_group(np.array(left), counts[left]):
                index = self.index if count < len(self.items) else self.exhaustive
                for some in np.split(group, range(USERS_AT_A_TIME, len(group), USERS_AT_A_TIME)):
                    found = index.search(users[some], count)
                    for user, places, scores, floor in zip(some, found.places, found.scores, found.floors, strict=True):
                        near = _near_the_top(places, scores, floor, k, excluded[user])
                        if near is not None and (len(near) >= k or count >= len(self.items)):
                            answers[user] = self._in_order(users[user], near, k)
            counts *= 4
        return [answers[user] for user in range(len(users))]

    def _in_order(self, user: Tensor, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """In float32, the last digits of a score depend on the shape of its batch, which would decide ties."""
        exact = self._exact.paired(user[None].double(), self.items[places][None].double())[0].float().cpu().numpy()
        order = np.lexsort((places, -exact))[:k]
        return places[order], exact[order]


def _near_the_top(
    places: np.ndarray, scores: np.ndarray, floor: float, k: int, excluded: np.ndarray
) -> np.ndarray | None:
    """The best `k` and any that all but tie with them. None if more of those may lie beyond what was found."""
    allowed = (places >= 0) & ~fast_isin(places, excluded)
    places, first = np.unique(places[allowed], return_index=True)
    if len(places) < k:
        return places
    least = np.partition(scores := scores[allowed][first], -k)[-k]
    least -= ROUNDING * max(1, abs(least))
    return places[scores >= least] if floor < least else None
