"""Counts of keys, which are all that a map needs to know of a day's events."""

from collections.abc import Iterable, Sequence

import numpy as np

TALLY = np.dtype([("key", np.int64), ("count", np.int64), ("seen", np.int64)])
"""An id, how often it has occurred, and its latest event time in microseconds."""
MERGED_AT_A_TIME = 2**22


def tally(keys: np.ndarray, counts: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """One record for each distinct key, in key order."""
    if not len(keys):
        return np.empty(0, TALLY)
    order = np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    result = np.empty(len(starts), TALLY)
    result["key"] = keys[starts]
    result["count"] = np.add.reduceat(counts[order], starts)
    result["seen"] = np.maximum.reduceat(seen[order], starts)
    return result


def merge(tallies: Iterable[np.ndarray]) -> np.ndarray:
    """Memory follows the number of distinct keys, however many tallies repeat them."""
    held, unmerged = [np.empty(0, TALLY)], 0
    for each in tallies:
        held.append(each)
        unmerged += len(each)
        if unmerged > max(MERGED_AT_A_TIME, len(held[0])):
            held, unmerged = [_merged(held)], 0
    return _merged(held) if unmerged else held[0]


def _merged(tallies: Sequence[np.ndarray]) -> np.ndarray:
    return tally(*(np.concatenate([each[field] for each in tallies]) for field in ("key", "count", "seen")))


def places_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """The place of each key among keys that are in order, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    places = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
    return np.where(ordered[places] == keys, places, -1)
