"""A table's `zch:` settings, and the rules that they stand for: which ids may have a row, and which are the weaker."""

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
OLDEST = 36_500


def _whole_days(span: str) -> str:
    if not (span.endswith("d") and span[:-1].isdecimal() and 0 < int(span[:-1]) < OLDEST):
        raise ValueError(f'expected whole days, such as 30d, not "{span}".')
    return span


WholeDays = Annotated[str, AfterValidator(_whole_days)]


@dataclass(frozen=True)
class DayContext:
    day: date
    zone: str
    mean_count: float = 0
    """The day's events for each of its distinct ids, over the whole table."""
    so_far: np.ndarray | None = None
    """For a day that is taken in parts, from its second on: a tally of them all, if admission depends on it."""

    def ages(self, records: np.ndarray) -> np.ndarray:
        """The days since each record's latest event: 0 for today."""
        days = day_numbers(pa.array(np.ascontiguousarray(records["seen"])), self.zone).to_numpy()
        return np.clip(day_to_number(self.day) - days, 0, OLDEST)


class ZchSpec(Section):
    size: int = Field(ge=2, le=2**40)
    buckets: int | None = Field(None, gt=0)
    max_load: float = Field(0.8, gt=0, le=1)

    min_count: int = Field(1, gt=0)
    min_mean_multiple: float = Field(0, ge=0)
    admit_probability: float = Field(1, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)

    evict: Literal["lru", "lfu", "distance_lfu", "ttl"] = "lru"
    half_life: WholeDays | None = "7d"
    decay_exponent: float = Field(1, gt=0, le=10)
    ttl: WholeDays | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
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
        # Each bucket has an unknown row that training must teach, so small tables do better with few buckets.
        buckets = self.buckets or min(max(self.size // ROWS_PER_DEFAULT_BUCKET, 1), 1024)
        return Layout(buckets, -(-self.size // buckets))

    @property
    def capacity(self) -> int:
        """The most ids that one bucket holds."""
        rows = self.layout.bucket_rows
        return min(int(rows * self.max_load + 1e-9), rows - 1)

    @property
    def by_frequency(self) -> bool:
        return self.evict in ("lfu", "distance_lfu")

    @property
    def keeps_waiting(self) -> bool:
        """Whether the events of an id without a row can still help it to one on a later day."""
        return self.min_count > 1 or self.by_frequency

    def admits(self, candidates: np.ndarray, counts: np.ndarray, today: DayContext) -> np.ndarray:
        """`counts` has the candidates' events of today alone."""
        if today.so_far is not None and len(today.so_far):
            counts = today.so_far["count"][find_in_sorted(candidates["key"], today.so_far["key"])]
        passed = (candidates["count"] >= self.min_count) & (counts >= self.min_mean_multiple * today.mean_count)
        if self.admit_probability < 1:
            keys, counts = np.array(candidates["key"]), np.array(counts)
            passed &= _lucky(keys, counts, self.admit_probability, self.seed, today.day.toordinal())
        return passed

    def expired(self, records: np.ndarray, today: DayContext) -> np.ndarray:
        return today.ages(records) >= int(self.ttl[:-1]) if self.ttl else np.zeros(len(records), bool)

    def weights(self, records: np.ndarray, today: DayContext) -> np.ndarray:
        """A record holds its weight as of its latest event, so that it changes only on a day that has its id."""
        if self.evict != "lfu" or not self.half_life:
            return records["weight"]
        half_life = int(self.half_life[:-1])
        return records["weight"] * _by_age(lambda age: 0.5 ** (age / half_life), today.ages(records))

    def claims(self, newcomers: np.ndarray) -> np.ndarray:
        """The strength of ids that ask for a row today."""
        return newcomers["weight" if self.evict == "lfu" else "count"].astype(np.float64)

    def strengths(self, owners: np.ndarray, active: np.ndarray, today: DayContext) -> np.ndarray:
        """The strength of ids that have a row, of which the `active` ones have events today."""
        if self.evict == "lfu":
            return self.weights(owners, today)
        if self.evict == "distance_lfu":
            return owners["count"] / _by_age(lambda age: (age + 1) ** self.decay_exponent, today.ages(owners))
        active = active if today.so_far is None else active | (today.ages(owners) == 0)
        return np.where(active | (self.evict == "ttl"), np.inf, 0.0)


def _by_age(function: Callable[[int], float], ages: np.ndarray) -> np.ndarray:
    # numpy's powers differ in the last bit from one processor to another, which would settle ties differently.
    return np.array([function(age) for age in range(ages.max(initial=0) + 1)], np.float64)[ages]


@compiled
def _lucky(keys: np.ndarray, counts: np.ndarray, chance: float, seed: int, day: int) -> np.ndarray:
    """Each event has the chance. One draw for each key and day stands for all of its events."""
    salt, lucky = mix(mix(U64(seed) + U64(0x9E3779B97F4A7C15)) + U64(day)), np.empty(len(keys), np.bool_)
    for i, key in enumerate(keys):
        lucky[i] = (mix(mix(U64(key)) ^ salt) >> U64(11)) / 2.0**53 >= (1 - chance) ** counts[i]
    return lucky
