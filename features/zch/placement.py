"""Puts new keys into a ZCH map by linear probing. A key never moves once it has a row."""

import numpy as np

from features.runtime.compiled import compiled
from features.zch.layout import EMPTY, PROBES, home_slot


@compiled
def place_in_free_rows(
    row_keys: np.ndarray, occupied: np.ndarray, keys: np.ndarray, buckets: np.ndarray, capacity: int
) -> np.ndarray:
    """The fast path of `place_with_eviction`, for many buckets at once. Returns each key's row.

    Updates `row_keys`, and `occupied`, which counts each bucket's occupied rows. A bucket in which any key finds no
    free row is left as it was, and all of its keys get -1.
    """
    bucket_rows = len(row_keys) // len(occupied)
    rows = np.full(len(keys), -1)
    overflowed = np.zeros(len(occupied), np.bool_)
    for i, key in enumerate(keys):
        bucket = buckets[i]
        if not overflowed[bucket] and occupied[bucket] < capacity:
            slot = home_slot(key, bucket_rows)
            for _ in range(min(PROBES, bucket_rows)):
                row = bucket * bucket_rows + slot
                if row_keys[row] == EMPTY:
                    row_keys[row] = key
                    rows[i] = row
                    occupied[bucket] += 1
                    break
                slot = slot + 1 if slot + 1 < bucket_rows else 0
        overflowed[bucket] |= rows[i] < 0
    for i, bucket in enumerate(buckets):
        if overflowed[bucket] and rows[i] >= 0:
            row_keys[rows[i]] = EMPTY
            rows[i] = -1
            occupied[bucket] -= 1
    return rows


@compiled
def place_with_eviction(
    row_keys: np.ndarray, victims: np.ndarray, keys: np.ndarray, weaker_counts: np.ndarray, capacity: int
) -> np.ndarray:
    """Places keys, strongest first, in the `row_keys` of one bucket. Returns each key's row, or -1.

    `victims` has the rows that may be evicted, weakest first. Key i may evict any of the first `weaker_counts[i]`.
    """
    bucket_rows = len(row_keys)
    unevictable = len(victims)
    eviction_rank = np.full(bucket_rows, unevictable)  # each row's index in `victims`, or `unevictable`
    eviction_rank[victims] = np.arange(unevictable)
    room = capacity - (row_keys >= 0).sum()
    next_victim = 0
    rows = np.full(len(keys), -1)
    for i, key in enumerate(keys):
        while next_victim < unevictable and eviction_rank[victims[next_victim]] == unevictable:
            next_victim += 1
        if room <= 0 and next_victim >= weaker_counts[i]:
            break
        row = weakest = home_slot(key, bucket_rows)
        for _ in range(min(PROBES, bucket_rows) - 1):
            if row_keys[row] == EMPTY:
                break
            row = row + 1 if row + 1 < bucket_rows else 0
            if eviction_rank[row] < eviction_rank[weakest]:
                weakest = row
        if row_keys[row] != EMPTY:  # none of the probed rows is free, so the weakest of their owners has to go
            if eviction_rank[weakest] >= weaker_counts[i]:
                continue
            row = weakest
        elif room > 0:
            room -= 1
        else:  # the row is free, but the bucket is at its capacity
            row_keys[victims[next_victim]] = EMPTY
            eviction_rank[victims[next_victim]] = unevictable
        row_keys[row] = key
        eviction_rank[row] = unevictable
        rows[i] = row
    return rows
