"""Shard plans for when memory is tight. That is bin packing, which is left to scipy's integer solver."""

from collections.abc import Sequence
from fractions import Fraction
from math import floor, gcd
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

# The search is bounded by nodes, not by time, so that every machine arrives at the same plan.
MAX_NODES = 2000


class _Inequality(NamedTuple):
    """The constraint `extra_coefficients @ extra + slack_coefficients @ slack <= limit`.

    The slack variables are continuous. They measure how far a plan is from its goal, and the solver minimises them.
    """

    extra_coefficients: Any
    slack_coefficients: Any
    limit: np.ndarray


class BinPacking:
    """Solves for `extra` [tables * devices]: the buckets that a device gets beyond its share rounded down.

    `bucket_bytes` is [tables], `shares` [tables][devices] in buckets, and `capacities` [devices] in bytes. Each public
    method returns the buckets of each table on each device, or None if the solver finds no plan.
    """

    def __init__(
        self, bucket_bytes: Sequence[int], shares: Sequence[Sequence[Fraction]], capacities: Sequence[int]
    ) -> None:
        self.floors = np.array([[floor(share) for share in table] for table in shares], np.int64)
        self.share_remainders = np.array([float(share % 1) for table in shares for share in table])
        self.spare_buckets = np.array([int(sum(table)) for table in shares]) - self.floors.sum(1)
        # Sizes are counted in the buckets' greatest common divisor, and divided by `scale` for the solver.
        unit = gcd(*bucket_bytes)
        self.device_count = len(capacities)
        self.bucket_units = np.array(bucket_bytes, np.int64) // unit
        self.scale = float(self.bucket_units.max())
        self.free_units = (
            np.array([min(capacity // unit, 2**62) for capacity in capacities]) - self.bucket_units @ self.floors
        )
        self.free_fractions = np.array([capacity % unit / unit for capacity in capacities])
        self.device_loads = sparse.kron(self.bucket_units[None] / self.scale, sparse.eye(self.device_count))
        self.table_totals = sparse.kron(sparse.eye(len(bucket_bytes)), np.ones((1, self.device_count)))
        self.min_extra = -self.floors.ravel()
        self.max_extra = np.repeat(self.floors.sum(1) + self.spare_buckets, self.device_count) - self.floors.ravel()

    def most_even(self, bounds: Sequence[Sequence[tuple[int, int]]]) -> list[list[int]] | None:
        """Keeps each bucket count within its `bounds`, and minimises how far any device is from its share of bytes."""
        lower, upper = (np.array(bounds)[..., end].ravel() - self.floors.ravel() for end in (0, 1))
        loads = self.device_loads
        worst = np.ones((self.device_count, 1))
        target = loads @ self.share_remainders
        near_target = [_Inequality(loads, -worst, target), _Inequality(-loads, -worst, -target)]
        return self._solve_within_capacity(lower, upper, np.ones(1), near_target)

    def nearest(self) -> list[list[int]] | None:
        """The plan that moves the fewest bytes away from their shares."""
        eye = sparse.eye(self.floors.size)
        costs = np.repeat(self.bucket_units / self.scale, self.device_count)
        near_shares = [_Inequality(eye, -eye, self.share_remainders), _Inequality(-eye, -eye, -self.share_remainders)]
        return self._solve_within_capacity(self.min_extra, self.max_extra, costs, near_shares)

    def least_overfull(self) -> list[list[int]] | None:
        """The plan that needs the least memory added."""
        free = (self.free_units + self.free_fractions) / self.scale
        overflow = _Inequality(self.device_loads, -sparse.eye(self.device_count), free)
        extra = self._solve(self.min_extra, self.max_extra, np.ones(self.device_count), [overflow], gap=0)
        return None if extra is None else (self.floors + extra).tolist()

    def _solve_within_capacity(
        self, lower: np.ndarray, upper: np.ndarray, costs: np.ndarray, inequalities: list[_Inequality]
    ) -> list[list[int]] | None:
        no_slack = sparse.csr_array((self.device_count, len(costs)))
        max_extra_if_alone = (self.free_units + self.bucket_units @ self.floors) // self.bucket_units[
            :, None
        ] - self.floors
        upper = np.minimum(upper, max_extra_if_alone.ravel())
        if (lower > upper).any():
            return None
        # The solver's tolerance may overfill a device by a few bytes. In that case, solve again with a margin.
        for margin in (0, 1e-5, 1e-3):
            fits = _Inequality(self.device_loads, no_slack, self.free_units / self.scale - margin)
            if (extra := self._solve(lower, upper, costs, [*inequalities, fits], gap=0.02)) is None:
                break
            if (self.bucket_units @ extra <= self.free_units).all():
                return (self.floors + extra).tolist()
        return None

    def _solve(
        self, lower: np.ndarray, upper: np.ndarray, costs: np.ndarray, inequalities: list[_Inequality], gap: float
    ) -> np.ndarray | None:
        """Returns the `extra` [tables, devices] that minimises `costs @ slack`, to within the relative `gap`."""
        extra_count = self.floors.size
        slack_count = len(costs)
        totals = sparse.hstack([self.table_totals, sparse.csr_array((len(self.spare_buckets), slack_count))])
        constraints = [LinearConstraint(totals, self.spare_buckets, self.spare_buckets)]
        for extra_coefficients, slack_coefficients, limit in inequalities:
            constraints.append(
                LinearConstraint(sparse.hstack([extra_coefficients, sparse.csr_array(slack_coefficients)]), ub=limit)
            )
        result = milp(
            np.append(np.zeros(extra_count), costs),
            integrality=np.arange(extra_count + slack_count) < extra_count,
            bounds=Bounds(np.append(lower, np.zeros(slack_count)), np.append(upper, np.full(slack_count, np.inf))),
            constraints=constraints,
            options={"node_limit": MAX_NODES, "mip_rel_gap": gap},
        )
        return None if result.x is None else result.x[:extra_count].round().astype(np.int64).reshape(self.floors.shape)
