"""A day's map, as a pure function of the day before's state and the day's counts."""

from dataclasses import dataclass, replace

import numpy as np

from features.columns.arrays import split_by_group
from features.runtime.compiled import compiled
from features.zch.counts import KEY_COUNT, find_in_sorted
from features.zch.layout import EMPTY, PROBES, Layout, home_slot
from features.zch.policy import DayContext, ZchSpec

ID_RECORD = np.dtype([*KEY_COUNT.descr, ("weight", np.float64)])
"""A tally over all days, and its count again as LFU's decay has left it."""
NOBODY = (EMPTY, 0, 0, 0.0)


@dataclass(frozen=True)
class MapState:
    """A run of buckets: a record for each row, and in key order for the ids that are waiting for one."""

    buckets: range
    rows: np.ndarray
    waiting: np.ndarray

    @classmethod
    def empty(cls, layout: Layout, buckets: range) -> "MapState":
        rows = np.zeros(len(buckets) * layout.bucket_rows, ID_RECORD)
        rows["key"] = layout.empty(len(buckets))
        return cls(buckets, rows, np.empty(0, ID_RECORD))


@dataclass(frozen=True)
class MapChanges:
    """What a day has done to a state."""

    rows: np.ndarray
    """Those with another record now, in order."""
    waited: np.ndarray
    """The waiting list of the day before."""
    admitted: int
    evicted: int


class MapUpdater:
    """Takes a state through days, in place. Only a full bucket or a `ttl` makes a day cost more than its ids."""

    def __init__(self, spec: ZchSpec, state: MapState) -> None:
        self.spec, self.buckets, self.rows, self.waiting = spec, state.buckets, state.rows, state.waiting
        self.owners = self.rows["key"].copy()
        self.occupied = np.count_nonzero(self.owners.reshape(len(self.buckets), -1) >= 0, axis=1)
        """By bucket."""

    @property
    def state(self) -> MapState:
        return MapState(self.buckets, self.rows, self.waiting)

    def advance(self, counts: np.ndarray, today: DayContext) -> MapChanges:
        """Expires owners, then admits the day's new ids, the strongest first. A full bucket evicts only weaker ones."""
        spec, layout, rows, before = self.spec, self.spec.layout, self.rows, self.waiting
        found = layout.find(self.owners, counts["key"], self.buckets.start)
        active, strangers = np.sort(found[found >= 0]), counts[found < 0]
        places = found[found >= 0]
        rows.put(places, _added(spec, rows.take(places), counts[found >= 0], today))
        vacated = [self._expire(today)] if spec.ttl and today.so_far is None else []

        waited = find_in_sorted(strangers["key"], before["key"])
        earlier = np.zeros(len(strangers), ID_RECORD)
        earlier["key"], earlier["seen"] = strangers["key"], strangers["seen"]
        earlier[waited >= 0] = before[waited[waited >= 0]]
        candidates = _added(spec, earlier, strangers, today)
        claims, ready = spec.claims(candidates), np.flatnonzero(spec.admits(candidates, strangers["count"], today))
        ready = ready[np.argsort(-claims[ready], kind="stable")]

        keys, slots = candidates["key"][ready], np.full(len(candidates), -1)
        buckets = keys % layout.buckets - self.buckets.start
        slots[ready] = _place_in_free_rows(self.owners, self.occupied, keys, buckets, spec.capacity)
        rows.put(slots[slots >= 0], candidates[slots >= 0])
        if (crowded := slots[ready] < 0).any():
            for bucket, own in split_by_group(ready[crowded], buckets[crowded]):
                slots[own], evicted = self._make_room(bucket, active, candidates[own], claims[own], today)
                vacated.append(evicted)

        self.waiting = candidates[:0]
        if spec.keeps_waiting:
            absent = np.delete(before, waited[waited >= 0])
            self.waiting = _bounded(
                np.concatenate([absent[~spec.expired(absent, today)], candidates[slots < 0]]), layout
            )
        changed = np.sort(np.concatenate([active, slots[slots >= 0], *vacated]))
        changed = changed[np.diff(changed, prepend=-1) > 0]
        return MapChanges(changed, before, int(np.count_nonzero(slots >= 0)), sum(map(len, vacated)))

    def _expire(self, today: DayContext) -> np.ndarray:
        owned = np.flatnonzero(self.owners >= 0)
        expired = owned[self.spec.expired(self.rows.take(owned), today)]
        self.rows[expired], self.owners[expired] = NOBODY, EMPTY
        self.occupied -= np.bincount(expired // self.spec.layout.bucket_rows, minlength=len(self.buckets))
        return expired

    def _make_room(
        self, bucket: int, active: np.ndarray, newcomers: np.ndarray, claims: np.ndarray, today: DayContext
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives each newcomer's row or -1, and the rows whose owners were evicted."""
        span = self.spec.layout.span(bucket)
        rows, owners = self.rows[span], self.owners[span]
        owned, is_active, strengths = np.flatnonzero(owners >= 0), np.zeros(len(rows), bool), np.full(len(rows), np.inf)
        is_active[active[slice(*np.searchsorted(active, [span.start, span.stop]))] - span.start] = True
        strengths[owned] = self.spec.strengths(rows.take(owned), is_active[owned], today)
        slots = _admit(rows, strengths, newcomers, claims, self.spec.capacity)
        evicted = owned[rows["key"][owned] != owners[owned]]
        owners[:] = rows["key"]
        self.occupied[bucket] = np.count_nonzero(owners >= 0)
        return np.where(slots >= 0, slots + span.start, -1), evicted + span.start


def advance(spec: ZchSpec, before: MapState, counts: np.ndarray, today: DayContext) -> MapState:
    ledger = MapUpdater(spec, replace(before, rows=before.rows.copy()))
    ledger.advance(counts, today)
    return ledger.state


def reshape_state(
    spec: ZchSpec, buckets: range, owners: np.ndarray, waiting: np.ndarray, today: DayContext
) -> MapState:
    """The state of these buckets, from the records of their keys in a table of another shape. The weakest may lose."""
    strengths = spec.strengths(owners, np.zeros(len(owners), bool), today)
    owners = owners[np.lexsort((owners["key"], owners["count"], owners["seen"], strengths))[::-1]]
    return MapState(buckets, _filled(spec.layout, buckets, owners, spec.capacity), _bounded(waiting, spec.layout))


def reshape_map(owners: np.ndarray, layout: Layout, coming: np.ndarray | None = None) -> np.ndarray:
    """A map of this shape with the keys of another, or as many as find a row: first those that `coming` has too."""
    keys, parts = owners[owners >= 0], layout.parts
    if coming is not None:
        keys = keys[np.argsort(layout.find(coming, keys) < 0, kind="stable")]
    result = layout.empty()
    for part, own in split_by_group(keys, layout.part_of(keys)):
        records = np.zeros(len(own), ID_RECORD)
        records["key"] = own
        result[layout.part_span(part)] = _filled(layout, parts[part], records, layout.bucket_rows - 1)["key"]
    return result


def _filled(layout: Layout, buckets: range, records: np.ndarray, capacity: int) -> np.ndarray:
    rows, safe = MapState.empty(layout, buckets).rows, np.full(layout.bucket_rows, np.inf)
    for bucket, own in split_by_group(records, records["key"] % layout.buckets):
        _admit(rows[layout.span(bucket - buckets.start)], safe, own, np.zeros(len(own)), capacity)
    return rows


def _added(spec: ZchSpec, records: np.ndarray, counts: np.ndarray, today: DayContext) -> np.ndarray:
    """Adds the day's counts to a copy of their records, and gives it back."""
    records["weight"] = spec.weights(records, today) + counts["count"]
    records["count"] += counts["count"]
    records["seen"] = np.maximum(records["seen"], counts["seen"])
    return records


def _admit(
    bucket: np.ndarray, strengths: np.ndarray, newcomers: np.ndarray, claims: np.ndarray, capacity: int
) -> np.ndarray:
    """Places newcomers, whose claims fall, in one bucket, and gives the row of each, or -1."""
    owners = np.ascontiguousarray(bucket["key"])
    weak = np.flatnonzero(strengths < claims[0])
    victims = weak[np.lexsort((owners[weak], bucket["count"][weak], bucket["seen"][weak], strengths[weak]))]
    beaten = np.searchsorted(strengths[victims], claims)
    slots = _place(owners, victims, np.ascontiguousarray(newcomers["key"]), beaten, capacity)
    bucket[(owners == EMPTY) & (bucket["key"] != EMPTY)] = NOBODY
    bucket[slots[slots >= 0]] = newcomers[slots >= 0]
    return slots


@compiled
def _place_in_free_rows(
    owners: np.ndarray, occupied: np.ndarray, keys: np.ndarray, buckets: np.ndarray, capacity: int
) -> np.ndarray:
    """As `_place` would. A bucket in which any key finds no free row is left as it was, and its keys get -1."""
    size = len(owners) // len(occupied)
    slots, crowded = np.full(len(keys), -1), np.zeros(len(occupied), np.bool_)
    for i, key in enumerate(keys):
        bucket, slot = buckets[i], home_slot(key, size)
        for _ in range(0 if crowded[bucket] or occupied[bucket] >= capacity else min(PROBES, size)):
            if owners[bucket * size + slot] == EMPTY:
                slots[i], owners[bucket * size + slot] = bucket * size + slot, key
                occupied[bucket] += 1
                break
            slot = slot + 1 if slot + 1 < size else 0
        crowded[bucket] |= slots[i] < 0
    for i, bucket in enumerate(buckets):
        if crowded[bucket] and slots[i] >= 0:
            owners[slots[i]], slots[i] = EMPTY, -1
            occupied[bucket] -= 1
    return slots


@compiled
def _place(owners: np.ndarray, victims: np.ndarray, keys: np.ndarray, beaten: np.ndarray, capacity: int) -> np.ndarray:
    """A key may displace any of the first `beaten` victims."""
    size, safe = len(owners), len(victims)
    rank = np.full(size, safe)  # a row's place in the order of eviction
    rank[victims] = np.arange(safe)
    room, next_victim = capacity - (owners >= 0).sum(), 0
    slots = np.full(len(keys), -1)
    for i, key in enumerate(keys):
        while next_victim < safe and rank[victims[next_victim]] == safe:
            next_victim += 1
        if room <= 0 and next_victim >= beaten[i]:
            break
        slot = weakest = home_slot(key, size)
        for _ in range(min(PROBES, size) - 1):
            if owners[slot] == EMPTY:
                break
            slot = slot + 1 if slot + 1 < size else 0
            weakest = slot if rank[slot] < rank[weakest] else weakest
        if owners[slot] != EMPTY:  # no free row within reach: take the weakest owner's that is
            if rank[weakest] >= beaten[i]:
                continue
            slot = weakest
        elif room > 0:
            room -= 1
        else:
            owners[victims[next_victim]], rank[victims[next_victim]] = EMPTY, safe
        owners[slot], rank[slot], slots[i] = key, safe, slot
    return slots


def _bounded(waiting: np.ndarray, layout: Layout) -> np.ndarray:
    """In key order, and for each bucket no more than it has rows: the most recently seen."""
    if len(waiting) > layout.bucket_rows:
        kept = [
            own[np.lexsort((own["key"], -own["count"], -own["seen"]))[: layout.bucket_rows]]
            if len(own) > layout.bucket_rows
            else own
            for _, own in split_by_group(waiting, waiting["key"] % layout.buckets)
        ]
        waiting = np.concatenate(kept)
    return waiting[np.argsort(waiting["key"])]
