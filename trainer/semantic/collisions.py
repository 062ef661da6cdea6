"""Tells apart items that have identical codes. A later item never changes the codes of an earlier item."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from trainer.semantic.quantizer import row_chunks


def bucket_ids(codes: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of `codes` [items, levels] from 0, and returns each row's number."""
    buckets = np.zeros(len(codes), np.int64)
    for level in codes.T:  # numbered anew at each level, as the product of the sizes may pass 64 bits
        buckets = np.unique(buckets * (int(level.max()) + 1) + level, return_inverse=True)[1]
    return buckets


def collision_ordinals(codes: np.ndarray) -> np.ndarray:
    """For each row of codes [items, levels], how many earlier rows equal it."""
    buckets = bucket_ids(codes)
    sizes = np.bincount(buckets)
    ordinals = np.empty(len(codes), np.int32)
    ordinals[np.argsort(buckets, kind="stable")] = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ordinals


def reassign_collisions(
    codes: np.ndarray, fixed_row_count: int, last_size: int, distances: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns `codes` with a new last code in each row that repeats an earlier row.

    A row's *prefix* is all its codes but the last. The new code is the nearest that no row with that prefix uses. The
    first `fixed_row_count` rows stay as they are, and so does a row for which none of the `last_size` codes is free.
    `distances` takes row indices, and returns their distances to the last level's codes: [rows, last_size].
    """
    prefixes = bucket_ids(codes[:, :-1])
    colliding = fixed_row_count + np.flatnonzero(collision_ordinals(codes)[fixed_row_count:])
    colliding = colliding[np.argsort(prefixes[colliding], kind="stable")]
    last_codes_by_prefix = codes[np.argsort(prefixes), -1]
    offsets = np.cumsum([0, *np.bincount(prefixes)])
    row_distances = chain.from_iterable(map(distances, row_chunks(colliding, max(last_size, 1024))))

    result = codes.copy()
    prefix = -1
    is_taken = np.zeros(last_size, bool)
    for row, distance in zip(colliding.tolist(), row_distances, strict=True):
        if prefixes[row] != prefix:
            prefix = prefixes[row]
            is_taken[:] = False
            is_taken[last_codes_by_prefix[offsets[prefix] : offsets[prefix + 1]]] = True
        code = np.where(is_taken, np.inf, distance).argmin()
        if not is_taken[code]:
            result[row, -1] = code
            is_taken[code] = True
    return result
