"""Keys: XXH64 with seed 42 and the top bit cleared, computed straight from Arrow's buffers.

For text and integers a key equals Spark's `xxhash64(cast(id as string)) & (2^63 - 1)`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.ragged import to_mask
from features.runtime.compiled import compiled

NO_KEY = -1
U = np.uint64
SEED = U(42)
KEY_BITS = U(2**63 - 1)
P1, P2, P3 = U(0x9E3779B185EBCA87), U(0xC2B2AE3D27D4EB4F), U(0x165667B19E3779F9)
P4, P5 = U(0x85EBCA77C2B2AE63), U(0x27D4EB2F165667C5)


def hash_texts(texts: pa.Array) -> np.ndarray:
    """The int64 key of each value of a string or binary array. That of a null means nothing."""
    if len(texts) == 0:
        return np.empty(0, np.int64)
    texts = texts if texts.type == pa.large_binary() else texts.cast(pa.large_binary())
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    content = np.frombuffer(data or b"", np.uint8)
    bounds.flags.writeable = content.flags.writeable = False  # one signature, so one compilation
    return _hashes(content, bounds, SEED, KEY_BITS).view(np.int64)


def hash_ids(ids: pa.Array) -> np.ndarray:
    """`NO_KEY` for a null."""
    return np.where(to_mask(ids.is_null()), NO_KEY, hash_texts(ids)) if ids.null_count else hash_texts(ids)


def hash_composite_ids(parts: Sequence[pa.Array]) -> np.ndarray:
    """Of each row's ids together, or `NO_KEY` if one is null."""
    return hash_ids(join_length_prefixed(parts))


def hash_integer_rows(rows: np.ndarray) -> np.ndarray:
    """All 64 bits of XXH64, with seed 0, of each row of a matrix as little-endian int64s."""
    content, bounds = (
        np.ascontiguousarray(rows, "<i8").ravel().view(np.uint8),
        np.arange(len(rows) + 1) * 8 * rows.shape[1],
    )
    bounds.flags.writeable = content.flags.writeable = False
    return _hashes(content, bounds, U(0), ~U(0))


class KeyIndex:
    """Finds a few keys among many. Arrow's `index_in` would hash all of those again for each call."""

    def __init__(self, keys: np.ndarray) -> None:
        """A negative key is never found."""
        order = np.argsort(keys, kind="stable")[(keys < 0).sum() :]
        self._keys, self._places = keys[order], order

    @classmethod
    def of(cls, texts: pa.Array) -> "KeyIndex":
        return cls(hash_ids(texts))

    def places(self, keys: np.ndarray) -> np.ndarray:
        """-1 for one that is not there."""
        return _places(self._keys, self._places, keys)

    def index_in(self, texts: pa.Array) -> pa.Array:
        places = self.places(hash_ids(texts))
        return pa.array(places, mask=places < 0)


def join_length_prefixed(parts: Sequence[pa.Array]) -> pa.Array:
    """Joins texts row by row as `<bytes>:<text>` each, so that ("a_b", "c") and ("a", "b_c") stay apart."""
    pieces = [piece for part in parts for piece in (pc.binary_length(part).cast(pa.string()), ":", part)]
    return pc.binary_join_element_wise(*pieces, "")


@compiled
def _places(held: np.ndarray, places: np.ndarray, keys: np.ndarray) -> np.ndarray:
    found = np.searchsorted(held, keys)
    for i, at in enumerate(found):
        found[i] = places[at] if at < len(held) and held[at] == keys[i] else -1
    return found


@compiled
def _rotate(x: np.uint64, bits: int) -> np.uint64:
    return (x << U(bits)) | (x >> U(64 - bits))


@compiled
def _word(data: np.ndarray, at: int, size: int) -> np.uint64:
    word = U(0)
    for i in range(size):
        word |= U(data[U(at + i)]) << U(8 * i)
    return word


@compiled
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * P2, 31) * P1


@compiled
def _hashes(data: np.ndarray, bounds: np.ndarray, seed: np.uint64, bits: np.uint64) -> np.ndarray:
    keys = np.empty(len(bounds) - 1, np.uint64)
    for i in range(len(keys)):
        at, end = bounds[i], bounds[i + 1]
        h = seed + P5
        if end - at >= 32:
            a, b, c, d = seed + P1 + P2, seed + P2, seed, seed - P1
            while end - at >= 32:
                a, b = _round(a, _word(data, at, 8)), _round(b, _word(data, at + 8, 8))
                c, d = _round(c, _word(data, at + 16, 8)), _round(d, _word(data, at + 24, 8))
                at += 32
            h = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
            for lane in (a, b, c, d):
                h = (h ^ _round(U(0), lane)) * P1 + P4
        h += U(end - bounds[i])
        while end - at >= 8:
            h = _rotate(h ^ _round(U(0), _word(data, at, 8)), 27) * P1 + P4
            at += 8
        if end - at >= 4:
            h = _rotate(h ^ (_word(data, at, 4) * P1), 23) * P2 + P3
            at += 4
        while at < end:
            h = _rotate(h ^ (U(data[at]) * P5), 11) * P1
            at += 1
        h = (h ^ (h >> U(33))) * P2
        h = (h ^ (h >> U(29))) * P3
        keys[i] = (h ^ (h >> U(32))) & bits
    return keys
