"""A table's `zch:` settings, and the admission and eviction rules that they stand for.

An id that has a row is its owner, and one that asks for a row is a newcomer. The eviction policy gives both a
strength. In a full bucket, a newcomer evicts only an owner that is strictly weaker.

The methods of `ZchSpec` take arrays of `update.ID_RECORD`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, Field, model_validator

from features.columns.days import day_numbers, day_to_number
from features.runtime.compiled import compiled
from features.runtime.sections import Section
from features.zch.counts import find_in_sorted
from features.zch.layout import U64, Layout, mix

ROWS_PER_DEFAULT_BUCKET = 65_536
MAX_AGE_DAYS = 36_500


def _check_whole_days(duration: str) -> str:
    if not (duration.endswith("d") and duration[:-1].isdecimal() and 0 < int(duration[:-1]) < MAX_AGE_DAYS):
        raise ValueError(f'expected whole days, such as 30d, not "{duration}".')
    return duration


WholeDays = Annotated[str, AfterValidator(_check_whole_days)]


@dataclass(frozen=True)
class DayContext:
    """What the rules need to know about the day that a map is being updated for."""

    day: date
    zone: str
    mean_count: float = 0
    """The day's events per distinct id, over the whole table."""
    counts_so_far: np.ndarray | None = None
    """For a day that comes in chunks, as in a stream: the KEY_COUNTs of all its chunks up to and including this one. It
    is empty if admission does not need them, and None for a whole day or the first chunk."""

    def ages(self, records: np.ndarray) -> np.ndarray:
        """Returns the days since each record was last seen: 0 for today."""
        last_days = day_numbers(pa.array(np.ascontiguousarray(records["seen"])), self.zone).to_numpy()
        return np.clip(day_to_number(self.day) - last_days, 0, MAX_AGE_DAYS)


class ZchSpec(Section):
    """Zero-collision hashing (ZCH): every id gets an embedding row that it shares with no other id.

    The feature job updates the map from ids to rows each day. It admits new ids and, when the table is full, evicts old
    ones. Ids without a row use an out-of-vocabulary (OOV) row. These keys can change from one day to the next without a
    rebuild.

    ```yaml
    features:
      item: {type: id, zch: {size: 65536, min_count: 2, ttl: 30d}}
    ```
    """

    size: int = Field(ge=2, le=2**40)
    """The number of rows in the embedding table, rounded up to a multiple of `buckets`. Ids fill at most `max_load` of
    them, so allow about 1.25 rows for each id that should be remembered.
    """
    buckets: int | None = Field(None, gt=0)
    """The number of equal ranges of rows that the table is split into. An id always belongs to the same bucket, and
    each bucket has one OOV row. Tables are sharded by bucket. If unset, there is one bucket for each 65,536 rows, up to
    1,024 buckets.
    """
    max_load: float = Field(0.8, gt=0, le=1)
    """The fraction of a bucket's rows that ids may fill."""

    min_count: int = Field(1, gt=0)
    """How many times an id must occur, over any number of days, before it gets a row."""
    min_mean_multiple: float = Field(0, ge=0)
    """To get a row, an id must also occur on one day at least this many times as often as the table's average id on
    that day.
    """
    admit_probability: float = Field(1, gt=0, le=1)
    """The probability that one occurrence of a new id admits it, so that frequent ids get a row sooner."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the random draws for `admit_probability`."""

    evict: Literal["lru", "lfu", "distance_lfu", "ttl"] = "lru"
    """Which id loses its row when a new id needs one in a full bucket.

    - `lru`: the id that was seen least recently. An id that was seen on the current day is never evicted.
    - `lfu`: the id with the lowest count, where counts decay by `half_life`.
    - `distance_lfu`: the id with the lowest `count / (1 + days since it was seen) ^ decay_exponent`.
    - `ttl`: none. Rows become free only through the key `ttl`.

    With `lfu` and `distance_lfu`, the new id gets the row only if its count is strictly higher than that score.
    """
    half_life: WholeDays | None = "7d"
    """For `evict: lfu`, the age at which an occurrence counts half, in whole days. `null` switches decay off."""
    decay_exponent: float = Field(1, gt=0, le=10)
    """For `evict: distance_lfu`, the exponent of the id's age. A higher value evicts idle ids sooner."""
    ttl: WholeDays | None = None
    """The time to live, in whole days, such as `30d`. With any `evict` policy, an id that has not occurred for this
    long loses its row and its count. If unset, ids do not expire.
    """

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.capacity < 1:
            raise ValueError("a bucket would have no room for ids. Raise size, or lower buckets.")
        if self.evict == "ttl" and not self.ttl:
            raise ValueError("evict: ttl needs the time to live, such as `ttl: 30d`.")
        for option, policy in (("half_life", "lfu"), ("decay_exponent", "distance_lfu")):
            if option in self.definition() and self.evict != policy:
                raise ValueError(f"{option} is for `evict: {policy}`.")
        return self

    @property
    def layout(self) -> Layout:
        """The table's shape. `size` is rounded up to whole buckets."""
        # Each bucket has an out-of-vocabulary row that has to be trained, so small tables do better with few buckets.
        buckets = self.buckets or min(max(self.size // ROWS_PER_DEFAULT_BUCKET, 1), 1024)
        return Layout(buckets, -(-self.size // buckets))

    @property
    def capacity(self) -> int:
        """The most ids that one bucket holds."""
        rows = self.layout.bucket_rows
        return min(int(rows * self.max_load + 1e-9), rows - 1)

    @property
    def keeps_waiting(self) -> bool:
        """Whether ids without a row go on a waiting list, where their counts may earn them a row on a later day."""
        return self.min_count > 1 or self.evict in ("lfu", "distance_lfu")

    def admits(self, newcomers: np.ndarray, day_counts: np.ndarray, today: DayContext) -> np.ndarray:
        """Returns a mask of the newcomers that may get a row. `day_counts` has their counts for today alone."""
        so_far = today.counts_so_far
        if so_far is not None and len(so_far):
            day_counts = so_far["count"][find_in_sorted(newcomers["key"], so_far["key"])]
        admitted = (newcomers["count"] >= self.min_count) & (day_counts >= self.min_mean_multiple * today.mean_count)
        if self.admit_probability < 1:
            admitted &= _draw_admissions(
                np.array(newcomers["key"]),
                np.array(day_counts),
                self.admit_probability,
                self.seed,
                today.day.toordinal(),
            )
        return admitted

    def is_expired(self, records: np.ndarray, today: DayContext) -> np.ndarray:
        """Returns a mask of the records that were last seen `ttl` or more days ago."""
        if not self.ttl:
            return np.zeros(len(records), bool)
        return today.ages(records) >= int(self.ttl[:-1])

    def decayed_weights(self, records: np.ndarray, today: DayContext) -> np.ndarray:
        """Returns LFU weights decayed to today. Records store the weight as of their last event, so idle ones don't
        change.
        """
        if self.evict != "lfu" or not self.half_life:
            return records["weight"]
        half_life = int(self.half_life[:-1])
        return records["weight"] * _map_ages(lambda age: 0.5 ** (age / half_life), today.ages(records))

    def newcomer_strengths(self, newcomers: np.ndarray) -> np.ndarray:
        """Returns each newcomer's strength: its decayed weight under `lfu`, and otherwise its count."""
        return newcomers["weight" if self.evict == "lfu" else "count"].astype(np.float64)

    def owner_strengths(self, owners: np.ndarray, seen_today: np.ndarray, today: DayContext) -> np.ndarray:
        """Returns each owner's strength, which is infinite if it cannot be evicted.

        `seen_today` is a mask of the owners that have new events.
        """
        if self.evict == "lfu":
            return self.decayed_weights(owners, today)
        if self.evict == "distance_lfu":
            return owners["count"] / _map_ages(lambda age: (age + 1) ** self.decay_exponent, today.ages(owners))
        if today.counts_so_far is not None:  # an earlier chunk of the day may have had the id
            seen_today = seen_today | (today.ages(owners) == 0)
        return np.where(seen_today | (self.evict == "ttl"), np.inf, 0.0)


def _map_ages(function: Callable[[int], float], ages: np.ndarray) -> np.ndarray:
    # numpy's powers differ in the last bit from one processor to another, which would break ties differently.
    return np.array([function(age) for age in range(ages.max(initial=0) + 1)], np.float64)[ages]


@compiled
def _draw_admissions(keys: np.ndarray, counts: np.ndarray, probability: float, seed: int, day: int) -> np.ndarray:
    """Each event admits its id with `probability`. One repeatable draw per key and day stands for all its events."""
    salt = mix(mix(U64(seed) + U64(0x9E3779B97F4A7C15)) + U64(day))
    admitted = np.empty(len(keys), np.bool_)
    for i, key in enumerate(keys):
        uniform = (mix(mix(U64(key)) ^ salt) >> U64(11)) / 2.0**53
        admitted[i] = uniform >= (1 - probability) ** counts[i]
    return admitted
