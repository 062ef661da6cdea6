"""Draws a batch's candidates. Every rank draws the same from its own copy of the catalogue, so there is no server."""

from dataclasses import dataclass

import numpy as np

from features.columns.ragged import lengths_to_offsets
from trainer.config.sections.retrieval import Negatives
from trainer.serving.stored.items import SeenItems

LEAST_CHANCE = 1e-12


@dataclass(frozen=True)
class Candidates:
    """Each item is there once, however often it was drawn. So a user's own item is never among its negatives."""

    places: np.ndarray
    """In the catalogue, those that were chosen first."""
    chosen: int
    targets: np.ndarray
    """For each row, its candidate."""
    offsets: np.ndarray
    """For each candidate, -log Q, or -inf if it is not for every row."""
    exceptions: tuple[np.ndarray, np.ndarray, np.ndarray]
    """Rows, candidates, and the offsets that hold for those pairs."""


class Sampler:
    """`events` and `choices` have a count for each item: in the catalogue, and among the rows that batches come from.

    `hard` has the places of each key's hard negatives.
    """

    def __init__(self, spec: Negatives, events: np.ndarray, choices: np.ndarray, hard: SeenItems | None) -> None:
        self.spec, self.hard, self.size = spec, hard, len(events)
        weights = np.where(events > 0, events.astype(float) ** spec.power, 0) if events.any() else np.ones(self.size)
        self._popular, self._in_batch = weights / weights.sum(), choices / max(1, choices.sum())
        self._ends = np.cumsum(self._popular)

    def chances(self, places: np.ndarray, rows: int) -> np.ndarray:
        """Q: that an item is among the candidates of a batch, by any of the ways to get there."""
        spec = self.spec
        ways = (self._in_batch[places], rows * spec.in_batch), (1 / self.size, spec.uniform)
        missed = sum(
            np.log1p(-np.minimum(own, 1 - LEAST_CHANCE)) * count
            for own, count in (*ways, (self._popular[places], spec.popular))
        )
        return np.maximum(-np.expm1(missed), LEAST_CHANCE)

    def offsets(self, places: np.ndarray, rows: int) -> np.ndarray:
        """-log Q, unless that is turned off."""
        return -np.log(self.chances(places, rows)).astype(np.float32) * self.spec.log_q

    def shared(self, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In order, the places that are negatives for every row."""
        return np.union1d(self._drawn(rng), chosen[(chosen >= 0) & self.spec.in_batch])

    def _drawn(self, rng: np.random.Generator) -> np.ndarray:
        popular = np.searchsorted(self._ends, rng.random(self.spec.popular) * self._ends[-1], "right")
        return np.concatenate([rng.integers(self.size, size=self.spec.uniform), popular])

    def draw(
        self, chosen: np.ndarray, users: np.ndarray, hard_keys: np.ndarray, rng: np.random.Generator
    ) -> Candidates:
        """`chosen` has each row's place in the catalogue, and `users` its user's key. Either is -1 for none."""
        spec, counted, drawn = self.spec, np.flatnonzero(chosen >= 0), self._drawn(rng)
        hard_rows, hard = self._hard(counted, hard_keys, rng)
        firsts = np.unique(chosen[counted])
        places = np.concatenate(
            [firsts, np.setdiff1d(np.concatenate([drawn, hard, [0][len(firsts) :]]).astype(np.int64), firsts)]
        )
        order = np.argsort(places)

        def candidate(own: np.ndarray) -> np.ndarray:
            return order[np.searchsorted(places, own, sorter=order)]

        targets = np.zeros(len(chosen), np.int64)
        targets[counted] = candidate(chosen[counted])
        offsets = self.offsets(places, len(counted))
        shared = np.isin(places, drawn) | ((np.arange(len(places)) < len(firsts)) & spec.in_batch)
        # A hard negative gets the offset of the row's own item, so that the two are compared as they will be in use.
        kinds = (
            (np.arange(len(chosen)), targets, offsets[targets]),
            (*_of_the_same_user(counted, users, targets), -np.inf),
            (hard_rows, candidate(hard), offsets[targets[hard_rows]]),
        )
        rows, columns, values = (
            np.concatenate([np.broadcast_to(own[n], len(own[0])) for own in kinds]) for n in range(3)
        )
        kept = np.unique(rows * len(places) + columns, return_index=True)[1]  # where kinds overlap, the first holds
        exceptions = rows[kept], columns[kept], values[kept].astype(np.float32)
        return Candidates(
            places, len(firsts), targets, np.where(shared, offsets, -np.inf).astype(np.float32), exceptions
        )

    def _hard(self, rows: np.ndarray, keys: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Of a key with more than `count`, a run of that many, from a random start."""
        if not (self.hard and self.spec.hard):
            return rows[:0], rows[:0]
        starts, stops = (np.searchsorted(self.hard.users, keys[rows], side) for side in ("left", "right"))
        sizes = stops - starts
        owners, steps = _runs(np.minimum(sizes, self.spec.hard.count))
        turns = rng.integers(np.maximum(sizes, 1))
        return rows[owners], self.hard.places[starts[owners] + (turns[owners] + steps) % sizes[owners]]


def _runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths end to end, each element's run, and its place in that."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - lengths_to_offsets(lengths)[owners]


def _of_the_same_user(rows: np.ndarray, users: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Accidental hits: each row, with every candidate that its user chose in this batch."""
    rows = rows[users[rows] >= 0]
    rows = rows[np.argsort(users[rows], kind="stable")]
    starts, stops = (np.searchsorted(users[rows], users[rows], side) for side in ("left", "right"))
    owners, steps = _runs(stops - starts)
    return rows[owners], targets[rows[starts[owners] + steps]]
