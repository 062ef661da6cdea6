"""Interleaves the row groups of a window, so that ranks can divide a batch by dividing the groups.

Every batch takes rows from all the window's groups, in proportion to their sizes. That order depends on the sizes
alone, so the batches are the same for any number of ranks. Each rank reads only the groups that are assigned to it.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from features.columns.ragged import concat_ranges, lengths_to_offsets

MAX_IMBALANCE = 1.25
"""In a short epoch, ranks divide a window's groups only if the busiest then has at most this times an equal share."""
SHORT_EPOCH_GROUPS = 12
"""Up to this many groups cost every rank less to read than an uneven division would cost in training."""


def interleaved_order(sizes: np.ndarray) -> np.ndarray:
    """Returns the rows of groups with these sizes, numbered end to end, in the interleaved order.

    Row `i` of a group of `n` rows is sorted by `(i + 1) / n`. Ties go to the earlier group.
    """
    return _sort_ranges(sizes, np.zeros_like(sizes), sizes)


def rows_taken(sizes: np.ndarray, count: int) -> np.ndarray:
    """Returns how many of the first `count` rows of `interleaved_order` are from each group, without sorting them."""
    total = max(1, int(sizes.sum()))
    surely_taken = sizes * count // total
    possibly_taken = np.minimum(sizes, sizes * (count + len(sizes)) // total)
    rest = _sort_ranges(sizes, surely_taken, possibly_taken - surely_taken)[: count - surely_taken.sum()]
    return surely_taken + np.bincount(np.searchsorted(sizes.cumsum(), rest, "right"), minlength=len(sizes))


def _sort_ranges(sizes: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns a range of each group's rows, numbered end to end, in the interleaved order."""
    rows = concat_ranges(starts, lengths)
    order = np.argsort((rows + 1) / sizes.repeat(lengths), kind="stable")
    return np.asarray((rows + (sizes.cumsum() - sizes).repeat(lengths))[order])


@dataclass(frozen=True)
class GroupAssignment:
    """Which ranks read which groups of a window.

    A *team* is some ranks that all read the same groups, and take equal slices of each batch's rows from those. With
    many groups, each rank is a team. With few, several ranks share one group.
    """

    team_of_group: np.ndarray
    team_of_rank: np.ndarray
    """In ascending order."""

    @classmethod
    def one_team(cls, group_count: int, rank_count: int) -> "GroupAssignment":
        """Returns the assignment in which every rank reads every group."""
        return cls(np.zeros(group_count, np.int64), np.zeros(rank_count, np.int64))

    def groups_of(self, rank: int) -> np.ndarray:
        """Returns the numbers of the groups that a rank reads, in order."""
        return np.flatnonzero(self.team_of_group == self.team_of_rank[rank])

    def rank_ranges(self, rows_by_group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each rank's slice starts and stops among its team's rows, given the rows of each group."""
        teams = self.team_of_rank
        team_rows = np.bincount(self.team_of_group, rows_by_group).astype(np.int64)[teams]
        slice_rows = -(-team_rows // np.bincount(teams)[teams])
        starts = slice_rows * (np.arange(len(teams)) - teams.searchsorted(teams))
        return np.minimum(starts, team_rows), np.minimum(starts + slice_rows, team_rows)


def assign_groups(sizes_by_window: Sequence[np.ndarray], rank_count: int) -> list[GroupAssignment]:
    """Divides the groups of each window of an epoch among the ranks, as evenly as whole groups allow.

    Where that is uneven, the ranks that have had the fewest rows so far get the most.
    """
    is_short_epoch = sum(map(len, sizes_by_window)) <= SHORT_EPOCH_GROUPS
    rows_so_far = np.zeros(rank_count, np.int64)
    assignments = []
    for sizes in sizes_by_window:
        if len(sizes) >= rank_count:
            assignment = _groups_to_ranks(sizes, rows_so_far)
        else:
            assignment = _ranks_to_groups(sizes, rank_count)
        starts, stops = assignment.rank_ranges(sizes)
        if is_short_epoch and (stops - starts).max() > MAX_IMBALANCE * sizes.sum() / rank_count:
            assignment = GroupAssignment.one_team(len(sizes), rank_count)
        else:
            rows_so_far += stops - starts
        assignments.append(assignment)
    return assignments


def _groups_to_ranks(sizes: np.ndarray, rows_so_far: np.ndarray) -> GroupAssignment:
    """Gives the largest group first, each to the rank with the fewest rows in this window."""
    loads = sorted((0, earlier_rows, rank) for rank, earlier_rows in enumerate(rows_so_far.tolist()))
    rank_of_group = np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes, kind="stable"):
        rows, earlier_rows, rank = loads[0]
        rank_of_group[group] = rank
        heapq.heapreplace(loads, (rows + int(sizes[group]), earlier_rows, rank))
    return GroupAssignment(rank_of_group, np.arange(len(rows_so_far)))


def _ranks_to_groups(sizes: np.ndarray, rank_count: int) -> GroupAssignment:
    """Gives each group a rank, and each further rank to the group whose ranks have the most rows."""
    team_sizes = np.ones(len(sizes), np.int64)
    for _ in range(rank_count - len(sizes)):
        team_sizes[np.argmax(sizes / team_sizes)] += 1
    return GroupAssignment(np.arange(len(sizes)), np.arange(len(sizes)).repeat(team_sizes))


@dataclass(frozen=True)
class RankRows:
    """The rows that one rank takes of a run of a window's interleaved rows. The run is ordered group by group."""

    pool_rows: np.ndarray
    """Their indices among the rows of the rank's groups, end to end."""
    batch_rows: np.ndarray
    """Their indices in the run."""
    counts_by_rank: np.ndarray
    """How many rows of the run each rank takes."""

    @classmethod
    def between(
        cls, before: np.ndarray, after: np.ndarray, sizes: np.ndarray, teams: GroupAssignment, rank: int
    ) -> "RankRows":
        """Returns the rank's rows between two results of `rows_taken`."""
        run_lengths = after - before
        starts, stops = teams.rank_ranges(run_lengths)
        groups = teams.groups_of(rank)
        team_offsets = lengths_to_offsets(run_lengths[groups])
        clipped_offsets = team_offsets.clip(starts[rank], stops[rank])
        skipped, lengths = (clipped_offsets - team_offsets)[:-1], np.diff(clipped_offsets)
        pool_starts = lengths_to_offsets(sizes[groups])[:-1] + before[groups] + skipped
        batch_starts = lengths_to_offsets(run_lengths)[groups] + skipped
        return cls(concat_ranges(pool_starts, lengths), concat_ranges(batch_starts, lengths), stops - starts)
