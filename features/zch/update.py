"""A day's map, as a pure function of the day before's state and the day's counts."""

from dataclasses import dataclass

import numpy as np

from features.compiled import compiled
from features.ragged import grouped
from features.zch.layout import EMPTY, PROBES, Layout, home
from features.zch.policy import Today, ZchSpec
from features.zch.tally import TALLY, places_among

RECORD = np.dtype([*TALLY.descr, ("weight", np.float64)])
"""A tally over all days, and its count again as LFU's decay has left it."""
NOBODY = (EMPTY, 0, 0, 0.0)


@dataclass(frozen=True)
class State:
    """A run of buckets: a record for each row, and in key order for the ids that are waiting for one."""

    buckets: range
    rows: np.ndarray
    waiting: np.ndarray

    @classmethod
    def empty(cls, layout: Layout, buckets: range) -> "State":
        rows = np.zeros(len(buckets) * layout.bucket_rows, RECORD)
        rows["key"] = layout.empty(len(buckets))
        return cls(buckets, rows, np.empty(0, RECORD))


def advance(spec: ZchSpec, before: State, counts: np.ndarray, today: Today) -> State:
    """Expires owners, then admits the day's new ids, the strongest first. A full bucket evicts only a weaker owner."""
    layout, rows = spec.layout, before.rows.copy()
    found = layout.find(np.ascontiguousarray(rows["key"]), counts["key"], before.buckets.start)
    places, strangers = found[found >= 0], counts[found < 0]
    rows[places] = _added(spec, rows[places], counts[found >= 0], today)
    active = np.zeros(len(rows), bool)
    active[places] = True
    if spec.ttl:
        owned = np.flatnonzero(rows["key"] >= 0)
        rows[owned[spec.expired(rows[owned], today)]] = NOBODY

    waited = places_among(strangers["key"], before.waiting["key"])
    earlier = np.zeros(len(strangers), RECORD)
    earlier["key"], earlier["seen"] = strangers["key"], strangers["seen"]
    earlier[waited >= 0] = before.waiting[waited[waited >= 0]]
    candidates = _added(spec, earlier, strangers, today)
    claims, ready = spec.claims(candidates), np.flatnonzero(spec.admits(candidates, strangers["count"], today))
    ready = ready[np.argsort(-claims[ready], kind="stable")]

    admitted = np.zeros(len(candidates), bool)
    for bucket, members in grouped(ready, candidates["key"][ready] % layout.buckets):
        span = layout.span(bucket - before.buckets.start)
        owned = np.flatnonzero(rows["key"][span] >= 0)
        strengths = np.full(layout.bucket_rows, np.inf)
        strengths[owned] = spec.strengths(rows[span][owned], active[span][owned], today)
        admitted[members] = _admit(rows[span], strengths, candidates[members], claims[members], spec.capacity)

    if not spec.keeps_waiting:
        return State(before.buckets, rows, candidates[:0])
    absent = np.delete(before.waiting, waited[waited >= 0])
    waiting = np.concatenate([absent[~spec.expired(absent, today)], candidates[~admitted]])
    return State(before.buckets, rows, _bounded(waiting, layout))


def inherited(spec: ZchSpec, buckets: range, owners: np.ndarray, waiting: np.ndarray, today: Today) -> State:
    """The state of these buckets, from the records of their keys in a table of another shape. The weakest may lose."""
    strengths = spec.strengths(owners, np.zeros(len(owners), bool), today)
    owners = owners[np.lexsort((owners["key"], owners["count"], owners["seen"], strengths))[::-1]]
    return State(buckets, _filled(spec.layout, buckets, owners, spec.capacity), _bounded(waiting, spec.layout))


def rehoused(owners: np.ndarray, layout: Layout, coming: np.ndarray | None = None) -> np.ndarray:
    """A map of this shape with the keys of another, or as many as find a row: first those that `coming` has too."""
    keys, parts = owners[owners >= 0], layout.parts
    if coming is not None:
        keys = keys[np.argsort(layout.find(coming, keys) < 0, kind="stable")]
    result = layout.empty()
    for part, own in grouped(keys, layout.part_of(keys)):
        records = np.zeros(len(own), RECORD)
        records["key"] = own
        result[layout.part_span(part)] = _filled(layout, parts[part], records, layout.bucket_rows - 1)["key"]
    return result


def _filled(layout: Layout, buckets: range, records: np.ndarray, capacity: int) -> np.ndarray:
    rows, safe = State.empty(layout, buckets).rows, np.full(layout.bucket_rows, np.inf)
    for bucket, own in grouped(records, records["key"] % layout.buckets):
        _admit(rows[layout.span(bucket - buckets.start)], safe, own, np.zeros(len(own)), capacity)
    return rows


def _added(spec: ZchSpec, records: np.ndarray, counts: np.ndarray, today: Today) -> np.ndarray:
    """Adds the day's counts to a copy of their records, and gives it back."""
    records["weight"] = spec.weights(records, today) + counts["count"]
    records["count"] += counts["count"]
    records["seen"] = np.maximum(records["seen"], counts["seen"])
    return records


def _admit(
    bucket: np.ndarray, strengths: np.ndarray, newcomers: np.ndarray, claims: np.ndarray, capacity: int
) -> np.ndarray:
    """Places newcomers, whose claims fall, in one bucket, and says which found a row."""
    owners = np.ascontiguousarray(bucket["key"])
    weak = np.flatnonzero(strengths < claims[0])
    victims = weak[np.lexsort((owners[weak], bucket["count"][weak], bucket["seen"][weak], strengths[weak]))]
    beaten = np.searchsorted(strengths[victims], claims)
    slots = _place(owners, victims, np.ascontiguousarray(newcomers["key"]), beaten, capacity)
    bucket[(owners == EMPTY) & (bucket["key"] != EMPTY)] = NOBODY
    bucket[slots[slots >= 0]] = newcomers[slots >= 0]
    return slots >= 0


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
        slot = weakest = home(key, size)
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
            for _, own in grouped(waiting, waiting["key"] % layout.buckets)
        ]
        waiting = np.concatenate(kept)
    return waiting[np.argsort(waiting["key"])]
