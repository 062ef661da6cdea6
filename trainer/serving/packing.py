"""Shard plans for when memory is tight. That is bin packing, which is left to an integer solver."""

from collections.abc import Sequence
from fractions import Fraction
from math import floor, gcd

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

# The search is bounded by nodes, not by time, so that every machine arrives at the same plan.
MOST_NODES = 2000
Counts = list[list[int]]


class Packing:
    """The unknowns are how many buckets each device has of each table, beyond its share rounded down."""

    def __init__(self, sizes: Sequence[int], shares: Sequence[Sequence[Fraction]], rooms: Sequence[int]) -> None:
        self.floors = np.array([[floor(share) for share in own] for own in shares], np.int64)
        self.fractions = np.array([float(share % 1) for own in shares for share in own])
        self.spare = np.array([int(sum(own)) for own in shares]) - self.floors.sum(1)
        unit, devices = gcd(*sizes), len(rooms)
        self.sizes = np.array(sizes, np.int64) // unit
        self.rooms = np.array([min(room // unit, 2**62) for room in rooms]) - self.sizes @ self.floors
        self.odd_bytes = np.array([room % unit / unit for room in rooms])
        self.scale = float(self.sizes.max())
        self.load = sparse.kron(self.sizes[None] / self.scale, sparse.eye(devices))
        self.total = sparse.kron(sparse.eye(len(sizes)), np.ones((1, devices)))
        self.free = (-self.floors.ravel(), np.repeat(self.floors.sum(1) + self.spare, devices) - self.floors.ravel())

    def most_even(self, bounds: Sequence[Sequence[tuple[int, int]]]) -> Counts | None:
        """With each count within its bounds, the plan whose worst device is nearest to its share of the bytes."""
        least, most = (np.array(bounds)[..., end].ravel() - self.floors.ravel() for end in (0, 1))
        target, worst = self.load @ self.fractions, np.ones((len(self.rooms), 1))
        within = [(self.load, -worst, target), (-self.load, -worst, -target)]
        return self._fitting((least, most), np.ones(1), within)

    def nearest(self) -> Counts | None:
        """The plan that moves the fewest bytes away from their shares."""
        each = sparse.eye(self.floors.size)
        costs = np.repeat(self.sizes / self.scale, len(self.rooms))
        return self._fitting(self.free, costs, [(each, -each, self.fractions), (-each, -each, -self.fractions)])

    def least_overfull(self) -> Counts | None:
        """The plan that needs the least memory added."""
        over = [(self.load, -sparse.eye(len(self.rooms)), (self.rooms + self.odd_bytes) / self.scale)]
        found = self._solve(self.free, np.ones(len(self.rooms)), over, 0)
        return None if found is None else (self.floors + found).tolist()

    def _fitting(self, bounds: tuple[np.ndarray, np.ndarray], costs: np.ndarray, limits: list[tuple]) -> Counts | None:
        nothing = sparse.csr_array((len(self.rooms), len(costs)))
        most = (self.rooms + self.sizes @ self.floors) // self.sizes[:, None] - self.floors
        bounds = bounds[0], np.minimum(bounds[1], most.ravel())
        if (bounds[0] > bounds[1]).any():
            return None
        # The solver's tolerance may overfill a device by a few bytes. Then it is given a margin.
        for margin in (0, 1e-5, 1e-3):
            fits = (self.load, nothing, self.rooms / self.scale - margin)
            if (found := self._solve(bounds, costs, [*limits, fits], 0.02)) is None:
                break
            if (self.sizes @ found <= self.rooms).all():
                return (self.floors + found).tolist()
        return None

    def _solve(
        self, bounds: tuple[np.ndarray, np.ndarray], costs: np.ndarray, limits: list[tuple], gap: float
    ) -> np.ndarray | None:
        """Minimises `costs @ slack`, where each limit (a, b, c) says that `a @ counts + b @ slack <= c`."""
        counts, slack = self.floors.size, len(costs)
        whole = sparse.hstack([self.total, sparse.csr_array((len(self.spare), slack))])
        result = milp(
            np.append(np.zeros(counts), costs),
            integrality=np.arange(counts + slack) < counts,
            bounds=Bounds(np.append(bounds[0], np.zeros(slack)), np.append(bounds[1], np.full(slack, np.inf))),
            constraints=[
                LinearConstraint(whole, self.spare, self.spare),
                *(LinearConstraint(sparse.hstack([a, sparse.csr_array(b)]), ub=c) for a, b, c in limits),
            ],
            options={"node_limit": MOST_NODES, "mip_rel_gap": gap},
        )
        return None if result.x is None else result.x[:counts].round().astype(np.int64).reshape(self.floors.shape)
