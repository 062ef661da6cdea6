"""The shape of a ZCH table, and where a key may live in it.

A map is one int64 per table row: the key that owns it, `EMPTY`, or `RESERVED`. Keys are placed where torchrec's
`HashZchManagedCollisionModule` looks for them.
"""

from dataclasses import dataclass

import numpy as np

from features.runtime.compiled import compiled

EMPTY, RESERVED = -1, -2
PROBES = 128
ROWS_PER_PART = 2**21
RECENT_BITS = 13

U64 = np.uint64


@dataclass(frozen=True)
class Layout:
    buckets: int
    bucket_rows: int

    @property
    def rows(self) -> int:
        return self.buckets * self.bucket_rows

    @property
    def part_buckets(self) -> int:
        """How many buckets make a part, which is what one task builds and one file stores."""
        return max(1, ROWS_PER_PART // self.bucket_rows)

    @property
    def parts(self) -> list[range]:
        """The buckets of each part."""
        return [
            range(self.buckets)[first : first + self.part_buckets]
            for first in range(0, self.buckets, self.part_buckets)
        ]

    def part_of(self, keys: np.ndarray) -> np.ndarray:
        return keys % self.buckets // self.part_buckets

    def span(self, bucket: int) -> slice:
        """A bucket's rows."""
        return slice(bucket * self.bucket_rows, (bucket + 1) * self.bucket_rows)

    def part_span(self, part: int) -> slice:
        rows = self.part_buckets * self.bucket_rows
        return slice(part * rows, min((part + 1) * rows, self.rows))

    def empty(self, buckets: int | None = None) -> np.ndarray:
        """A map, or a run of its buckets, with no owners."""
        owners = np.full((buckets or self.buckets, self.bucket_rows), EMPTY, np.int64)
        owners[:, -1] = RESERVED
        return owners.ravel()

    def unknown_rows(self, keys: np.ndarray) -> np.ndarray:
        """The reserved last row of each key's bucket."""
        return (keys % self.buckets + 1) * self.bucket_rows - 1

    def count_unknown(self, rows: np.ndarray) -> int:
        return int(np.count_nonzero(rows % self.bucket_rows == self.bucket_rows - 1))

    def find(self, owners: np.ndarray, keys: np.ndarray, first_bucket: int = 0) -> np.ndarray:
        """The place of each key in `owners`, which begins at `first_bucket`; -1 for a key that is not there."""
        return _find(np.require(owners, requirements="W"), np.array(keys), self.buckets, self.bucket_rows, first_bucket)

    def lookup(self, owners: np.ndarray, keys: np.ndarray, first_bucket: int = 0) -> np.ndarray:
        """Each key's own row of the table, or else its bucket's unknown row."""
        owners = owners if owners.flags.writeable else owners.copy()
        return _lookup(owners, np.array(keys), self.buckets, self.bucket_rows, first_bucket)


@compiled
def mix(h: np.uint64) -> np.uint64:
    h = (h ^ (h >> U64(33))) * U64(0xFF51AFD7ED558CCD)
    h = (h ^ (h >> U64(33))) * U64(0xC4CEB9FE1A85EC53)
    return h ^ (h >> U64(33))


@compiled
def home_slot(key: int, bucket_rows: int) -> int:
    """Where probing starts: MurmurHash3 x64-128 of the words (key, 0) with seed 0, its halves xored."""
    k = U64(key) * U64(0x87C37B91114253D5)
    a = ((k << U64(31)) | (k >> U64(33))) * U64(0x4CF5AD432745937F)
    a = ((a << U64(27)) | (a >> U64(37))) * U64(5) + U64(0x52DCE729)
    b = a * U64(5) + U64(0x38495AB5)
    a, b = a ^ U64(16), b ^ U64(16)
    a += b
    a, b = mix(a), mix(a + b)
    a += b
    return np.int64((a ^ (a + b)) % U64(bucket_rows))  # type: ignore[return-value]


@compiled
def home_slots(keys: np.ndarray, bucket_rows: int) -> np.ndarray:
    return np.array([home_slot(key, bucket_rows) for key in keys], np.int64)


@compiled
def scratch_slot(key: int, bits: int) -> np.uint64:
    """In a scratch table of 2**bits slots. Nothing that is stored depends on it."""
    return (U64(key) * U64(0x9E3779B97F4A7C15)) >> U64(64 - bits)


@compiled
def _search(owners: np.ndarray, key: int, base: int, bucket_rows: int) -> int:
    slot = home_slot(key, bucket_rows)
    # Eviction leaves holes and ids never move, so an empty row does not end the search.
    stop = slot + min(PROBES, bucket_rows)
    for row in range(U64(base + slot), U64(base + min(stop, bucket_rows))):
        if owners[row] == key:
            return np.int64(row)  # type: ignore[return-value]
    for wrapped in range(base, base + stop - bucket_rows):
        if owners[wrapped] == key:
            return wrapped
    return -1


@compiled
def _find(owners: np.ndarray, keys: np.ndarray, buckets: int, bucket_rows: int, first_bucket: int) -> np.ndarray:
    rows = np.empty(len(keys), np.int64)
    for i, key in enumerate(keys):
        rows[i] = _search(owners, key, (key % buckets - first_bucket) * bucket_rows, bucket_rows)
    return rows


@compiled
def _lookup(owners: np.ndarray, keys: np.ndarray, buckets: int, bucket_rows: int, first_bucket: int) -> np.ndarray:
    """Most events are of a few ids, so it remembers the rows that it has just found."""
    bits = min(int(np.log2(len(keys) + 2)), RECENT_BITS)
    rows, recent = np.empty(len(keys), np.int64), np.full((1 << bits, 2), -1)
    for i, key in enumerate(keys):
        slot = scratch_slot(key, bits)
        if recent[slot, 0] != key or key < 0:
            bucket = key % buckets
            row = _search(owners, key, (bucket - first_bucket) * bucket_rows, bucket_rows)
            recent[slot, 0] = key
            recent[slot, 1] = row + first_bucket * bucket_rows if row >= 0 else (bucket + 1) * bucket_rows - 1
        rows[i] = recent[slot, 1]
    return rows
