"""Tells apart the items whose codes are all the same. An item that comes earlier is never moved by a later one."""

from collections.abc import Callable, Iterator

import numpy as np

from trainer.semantic.quantizer import chunks


def buckets(codes: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of [items, levels] from 0."""
    found = np.zeros(len(codes), np.int64)
    for level in codes.T:  # numbered anew at each level, as the product of the sizes may pass 64 bits
        found = np.unique(found * (int(level.max()) + 1) + level, return_inverse=True)[1]
    return found


def ordinals(codes: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its codes."""
    bucket = buckets(codes)
    order, sizes = np.argsort(bucket, kind="stable"), np.bincount(bucket)
    found = np.empty(len(codes), np.int32)
    found[order] = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return found


def reassigned(codes: np.ndarray, fixed: int, size: int, remoteness: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Gives each row that repeats an earlier one the nearest last code that no row with its other codes has.

    The first `fixed` rows stay, and so does one for which none of the `size` codes is free. `remoteness` gives
    [rows, size] for some rows.
    """
    prefix, result = buckets(codes[:, :-1]), codes.copy()
    movers = fixed + np.flatnonzero(ordinals(codes)[fixed:])
    movers = movers[np.argsort(prefix[movers], kind="stable")]
    last_by_prefix, edges = codes[np.argsort(prefix), -1], np.cumsum([0, *np.bincount(prefix)])

    def distances() -> Iterator[np.ndarray]:
        for rows in chunks(movers, max(size, 1024)):
            yield from remoteness(rows)

    current, taken = -1, np.zeros(size, bool)
    for row, distance in zip(movers.tolist(), distances(), strict=True):
        if prefix[row] != current:
            current, taken[:] = prefix[row], False
            taken[last_by_prefix[edges[current] : edges[current + 1]]] = True
        if not taken[code := np.where(taken, np.inf, distance).argmin()]:
            result[row, -1], taken[code] = code, True
    return result
