"""Counts of keys, which are all that a map needs to know of a day's events."""

from collections.abc import Iterable, Sequence

import numpy as np

from features.runtime.compiled import compiled
from features.zch.layout import U64, scratch_slot

KEY_COUNT = np.dtype([("key", np.int64), ("count", np.int64), ("seen", np.int64)])
"""An id, how often it has occurred, and its latest event time in microseconds."""
MAX_UNMERGED_RECORDS = 2**22


def aggregate_counts(keys: np.ndarray, counts: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """One record for each distinct key, in key order."""
    found = _tally(*(np.require(each, np.int64, ["C", "W"]) for each in (keys, counts, seen)))
    return found.take(np.argsort(found[:, 0]), axis=0).view(KEY_COUNT).ravel()


@compiled
def _tally(keys: np.ndarray, counts: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """By hashing, as most keys are repeats, which need not be sorted."""
    bits, size = int(np.log2(len(keys) + 1)) + 2, 0
    slots, found = np.full(1 << bits, -1, np.int32), np.empty((len(keys), 3), np.int64)
    for i, key in enumerate(keys):
        slot = scratch_slot(key, bits)
        while slots[slot] >= 0 and found[U64(slots[slot]), 0] != key:
            slot = (slot + U64(1)) & U64(len(slots) - 1)
        if slots[slot] < 0:
            slots[slot], found[size, 0], found[size, 1], found[size, 2] = size, key, 0, seen[i]
            size += 1
        own = U64(slots[slot])
        found[own, 1] += counts[i]
        found[own, 2] = max(found[own, 2], seen[i])
    return found[:size]


def merge_counts(tallies: Iterable[np.ndarray]) -> np.ndarray:
    """Memory follows the number of distinct keys, however many tallies repeat them."""
    held, unmerged = [np.empty(0, KEY_COUNT)], 0
    for each in tallies:
        held.append(each)
        unmerged += len(each)
        if unmerged > max(MAX_UNMERGED_RECORDS, len(held[0])):
            held, unmerged = [_merged(held)], 0
    return _merged(held) if unmerged else held[0]


def _merged(tallies: Sequence[np.ndarray]) -> np.ndarray:
    return aggregate_counts(*(np.concatenate([each[field] for each in tallies]) for field in ("key", "count", "seen")))


def find_in_sorted(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """The place of each key among keys that are in order, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    places = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
    return np.where(ordered[places] == keys, places, -1)
