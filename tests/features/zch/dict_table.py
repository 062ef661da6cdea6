"""An oracle: the admission and eviction rules of a ZCH table in plain dicts. It ignores which row a key gets."""

import math
from collections import Counter, namedtuple

DAY_MICROS = 86_400 * 10**6
EVICTIONS = [
    {"evict": "lru"},
    {"evict": "lfu", "half_life": "2d"},
    {"evict": "lfu", "half_life": None},
    {"evict": "distance_lfu", "decay_exponent": 1.5},
    {"evict": "ttl", "ttl": "3d"},
    {"evict": "lfu", "ttl": "4d"},
]
ADMISSIONS = [
    {},
    {"min_count": 3},
    {"min_mean_multiple": 0.6},
    {"admit_probability": 0.3, "seed": 7},
    {"min_count": 2, "min_mean_multiple": 0.3, "admit_probability": 0.6},
]
Entry = namedtuple("Entry", "count seen weight")


def admission_draw(seed, day, key):
    """The number in [0, 1) that decides a key's admission, as in docs/reference/stored-formats.md.

    Days count from 1970.
    """

    def mix(h):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            h = (h % 2**64 ^ h % 2**64 >> 33) * factor % 2**64
        return h ^ h >> 33

    return (mix(mix(key) ^ mix(mix(seed + 0x9E3779B97F4A7C15) + day + 719_163)) >> 11) / 2**53


class DictTable:
    """The ids that own a row and those that wait for one, each in a dict from key to Entry."""

    def __init__(self, spec):
        self.spec = spec
        self.buckets = spec.layout.buckets
        self.owners = {}
        self.waiting = {}

    def records(self, entries):
        """The sorted (key, count, seen, weight) tuples of the dict that `entries` names: "owners" or "waiting"."""
        return sorted((key, *entry) for key, entry in getattr(self, entries).items())

    def advance(self, day, events):
        """Takes a day's (key, time) pairs, and gives the keys that lose their rows."""
        spec = self.spec
        counts = Counter(key for key, _ in events)
        last_seen = dict(sorted(events))
        previous_owners = set(self.owners)

        def age(entry):
            return day - entry.seen // DAY_MICROS

        def weight(entry):
            decays = spec.evict == "lfu" and spec.half_life
            return entry.weight * (0.5 ** (age(entry) / int(spec.half_life[:-1])) if decays else 1)

        def strength(key, entry):
            if spec.evict == "lfu":
                return weight(entry)
            if spec.evict == "distance_lfu":
                return entry.count / (age(entry) + 1) ** spec.decay_exponent
            if key not in self.owners:
                return entry.count
            return math.inf if key in counts or spec.evict == "ttl" else 0

        for key, count in counts.items():
            entries = self.owners if key in self.owners else self.waiting
            old = entries.get(key, Entry(0, day * DAY_MICROS, 0))
            entries[key] = Entry(old.count + count, max(old.seen, last_seen[key]), weight(old) + count)
        for entries in (self.owners, self.waiting):
            for key in [key for key, entry in entries.items() if spec.ttl and age(entry) >= int(spec.ttl[:-1])]:
                del entries[key]

        for key in sorted(counts.keys() - previous_owners, key=lambda key: (-strength(key, self.waiting[key]), key)):
            if (
                self.waiting[key].count < spec.min_count
                or counts[key] < spec.min_mean_multiple * (len(events) / len(counts))
                or admission_draw(spec.seed, day, key) < (1 - spec.admit_probability) ** counts[key]
            ):
                continue
            if len(rivals := self.bucket(self.owners, key)) >= spec.capacity:
                weakest_strength, *_, weakest = min(
                    (strength(rival_key, rival), rival.seen, rival.count, rival_key)
                    for rival_key, rival in rivals.items()
                )
                if weakest_strength >= strength(key, self.waiting[key]):
                    continue
                del self.owners[weakest]
            self.owners[key] = self.waiting.pop(key)

        max_waiting = spec.layout.bucket_rows if spec.min_count > 1 or "lfu" in spec.evict else 0
        for bucket in range(spec.layout.buckets):
            in_bucket = self.bucket(self.waiting, bucket)
            for key in sorted(in_bucket, key=lambda key: (-in_bucket[key].seen, -in_bucket[key].count, key))[
                max_waiting:
            ]:
                del self.waiting[key]
        return list(previous_owners - self.owners.keys())

    def bucket(self, entries, key):
        """The entries that are in the same bucket as `key`."""
        return {other: entry for other, entry in entries.items() if (other - key) % self.buckets == 0}
