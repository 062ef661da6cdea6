"""Hashes ids to keys, straight from Arrow's buffers. A key is XXH64 with seed 42 and the top bit cleared.

For text and integers a key equals Spark's `xxhash64(cast(id as string)) & (2^63 - 1)`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.arrays import to_mask
from features.runtime.compiled import compiled

NO_KEY = -1
"""The key of a missing id. Real keys are never negative."""
U64 = np.uint64
KEY_SEED = U64(42)
"""The xxHash64 seed with which ids are hashed to keys."""
KEY_MASK = U64(2**63 - 1)
"""Clears a hash's top bit, so that a key is a non-negative int64."""
PRIME_1 = U64(0x9E3779B185EBCA87)
PRIME_2 = U64(0xC2B2AE3D27D4EB4F)
PRIME_3 = U64(0x165667B19E3779F9)
PRIME_4 = U64(0x85EBCA77C2B2AE63)
PRIME_5 = U64(0x27D4EB2F165667C5)


def hash_texts(texts: pa.Array) -> np.ndarray:
    """Returns the int64 key of each value of a string or binary array. The key of a null is undefined."""
    if len(texts) == 0:
        return np.empty(0, np.int64)
    if texts.type != pa.large_binary():
        texts = texts.cast(pa.large_binary())
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return _xxh64(_read_only(data), _read_only(offsets), KEY_SEED, KEY_MASK).view(np.int64)


def hash_ids(ids: pa.Array) -> np.ndarray:
    """As `hash_texts`, with `NO_KEY` for a null."""
    return np.where(to_mask(ids.is_null()), NO_KEY, hash_texts(ids)) if ids.null_count else hash_texts(ids)


def hash_composite_ids(parts: Sequence[pa.Array]) -> np.ndarray:
    """One key for each row's ids in several columns, or `NO_KEY` if any of them is null."""
    return hash_ids(join_length_prefixed(parts))


def hash_integer_rows(rows: np.ndarray) -> np.ndarray:
    """Returns the full 64-bit XXH64, with seed 0, of each row of a matrix, taken as little-endian int64s."""
    data = np.ascontiguousarray(rows, "<i8").ravel().view(np.uint8)
    offsets = np.arange(len(rows) + 1) * 8 * rows.shape[1]
    return _xxh64(_read_only(data), _read_only(offsets), U64(0), ~U64(0))


def join_length_prefixed(parts: Sequence[pa.Array]) -> pa.Array:
    """Joins texts row by row as `<bytes>:<text>` each, so that ("a_b", "c") and ("a", "b_c") stay apart."""
    pieces = [piece for part in parts for piece in (pc.binary_length(part).cast(pa.string()), ":", part)]
    return pc.binary_join_element_wise(*pieces, "")


class KeyIndex:
    """Finds the positions of a few keys in a large array of keys, which Arrow's `index_in` would hash on every call."""

    def __init__(self, keys: np.ndarray) -> None:
        """Negative keys, such as `NO_KEY`, are left out."""
        self._positions = np.argsort(keys, kind="stable")[(keys < 0).sum() :]
        self._sorted_keys = keys[self._positions]

    @classmethod
    def of(cls, texts: pa.Array) -> "KeyIndex":
        """Indexes ids, given as text, by their hashed keys."""
        return cls(hash_ids(texts))

    def positions_of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the first position of each key in the indexed array, or -1 if it is absent."""
        return _find_positions(self._sorted_keys, self._positions, keys)

    def index_in(self, texts: pa.Array) -> pa.Array:
        """As Arrow's `index_in`: the position of each id, or null if it is absent."""
        positions = self.positions_of(hash_ids(texts))
        return pa.array(positions, mask=positions < 0)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Marks the array read-only, since numba compiles anew for each mix of writable and read-only arguments."""
    array.flags.writeable = False
    return array


@compiled
def _find_positions(sorted_keys: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
    result = np.searchsorted(sorted_keys, keys)
    for i, slot in enumerate(result):
        result[i] = positions[slot] if slot < len(sorted_keys) and sorted_keys[slot] == keys[i] else -1
    return result


@compiled
def _rotate_left(x: np.uint64, bits: int) -> np.uint64:
    return (x << U64(bits)) | (x >> U64(64 - bits))


@compiled
def _read_word(data: np.ndarray, start: int, size: int) -> np.uint64:
    """A little-endian integer of `size` bytes."""
    word = U64(0)
    for i in range(size):
        word |= U64(data[U64(start + i)]) << U64(8 * i)
    return word


@compiled
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate_left(lane + word * PRIME_2, 31) * PRIME_1


@compiled
def _xxh64(data: np.ndarray, offsets: np.ndarray, seed: np.uint64, mask: np.uint64) -> np.ndarray:
    """The masked hash of each `data[offsets[i] : offsets[i + 1]]`. The xxhash package would need a call for each."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(hashes)):
        position = offsets[i]
        end = offsets[i + 1]
        h = seed + PRIME_5
        if end - position >= 32:
            v1 = seed + PRIME_1 + PRIME_2
            v2 = seed + PRIME_2
            v3 = seed
            v4 = seed - PRIME_1
            while end - position >= 32:
                v1 = _round(v1, _read_word(data, position, 8))
                v2 = _round(v2, _read_word(data, position + 8, 8))
                v3 = _round(v3, _read_word(data, position + 16, 8))
                v4 = _round(v4, _read_word(data, position + 24, 8))
                position += 32
            h = _rotate_left(v1, 1) + _rotate_left(v2, 7) + _rotate_left(v3, 12) + _rotate_left(v4, 18)
            for lane in (v1, v2, v3, v4):
                h = (h ^ _round(U64(0), lane)) * PRIME_1 + PRIME_4
        h += U64(end - offsets[i])
        while end - position >= 8:
            h = _rotate_left(h ^ _round(U64(0), _read_word(data, position, 8)), 27) * PRIME_1 + PRIME_4
            position += 8
        if end - position >= 4:
            h = _rotate_left(h ^ (_read_word(data, position, 4) * PRIME_1), 23) * PRIME_2 + PRIME_3
            position += 4
        while position < end:
            h = _rotate_left(h ^ (U64(data[position]) * PRIME_5), 11) * PRIME_1
            position += 1
        h = (h ^ (h >> U64(33))) * PRIME_2
        h = (h ^ (h >> U64(29))) * PRIME_3
        hashes[i] = (h ^ (h >> U64(32))) & mask
    return hashes
