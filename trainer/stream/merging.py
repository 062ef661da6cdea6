"""Puts the partitions' messages into one order of event time, which is the same on every rank.

Each partition's are given in the order of their offsets, so one offset tells exactly which have been.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.store.manifest import TIME
from trainer.stream.dead_letter import OFFSET, PARTITION, Reject, by_schema
from trainer.stream.kafka import Standing

NO_TIME = np.iinfo(np.int64).min
RUN = 32
MESSAGE = np.dtype([("offset", np.int64), ("time", np.int64), ("rows", np.int64)])


@dataclass
class Parcel:
    """Some messages of one partition, decoded. Every part of it is in the order of offsets."""

    messages: np.ndarray = field(default_factory=lambda: np.empty(0, MESSAGE))
    tables: list[pa.Table] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)

    def extend(self, other: "Parcel") -> None:
        self.messages = np.concatenate([self.messages, other.messages])
        self.tables += other.tables
        self.rejects += other.rejects

    def pop(self, count: int) -> "Parcel":
        stop = self.messages["offset"][count - 1] + 1
        cuts = [int(np.searchsorted(table[OFFSET].to_numpy(), stop)) for table in self.tables]
        tables = [table[:cut] for table, cut in zip(self.tables, cuts, strict=True) if cut]
        first = Parcel(self.messages[:count], tables, [own for own in self.rejects if own.offset < stop])
        self.tables = [table[cut:] for table, cut in zip(self.tables, cuts, strict=True) if cut < len(table)]
        self.messages, self.rejects = self.messages[count:], self.rejects[len(first.rejects) :]
        return first


def parcels_of(places: Sequence[tuple[int, int]], tables: list[pa.Table], rejects: list[Reject]) -> dict[int, Parcel]:
    """`places` has every message's partition and offset. One without rows still takes its turn."""
    parcels, every = dict[int, Parcel](), np.array(places, np.int64).reshape(-1, 2)
    for partition, offsets in split_by_group(every[:, 1], every[:, 0]):
        messages = np.zeros(len(offsets), MESSAGE)
        messages["offset"], messages["time"] = offsets, NO_TIME
        parcels[int(partition)] = Parcel(messages, [], sorted(own for own in rejects if own.partition == partition))
    for table in tables:
        offsets, times = table[OFFSET].to_numpy(), table[TIME].to_numpy()
        order = np.argsort(offsets, kind="stable")
        for partition, rows in split_by_group(order, table[PARTITION].to_numpy()[order]):
            own = parcels[int(partition)]
            own.tables.append(table.take(rows))
            np.add.at(own.messages["rows"], message := np.searchsorted(own.messages["offset"], offsets[rows]), 1)
            np.maximum.at(own.messages["time"], message, times[rows])
    return parcels


def _turns(times: np.ndarray) -> np.ndarray:
    """A message that is late waits for those before it. One that is dated after most of the next ones does not."""
    turns, timed = times.copy(), np.flatnonzero(times != NO_TIME)
    if len(timed):
        runs = np.pad(times[timed], (0, -len(timed) % RUN + RUN), "edge").reshape(-1, RUN)
        turns[timed] = np.minimum(times[timed], np.sort(runs[1:])[:, RUN // 2].repeat(RUN)[: len(timed)])
    return np.maximum.accumulate(turns)


@dataclass(frozen=True)
class Chunk:
    tables: list[pa.Table]
    rejects: list[Reject]
    messages: int


class Merger:
    def __init__(self, offsets: Mapping[int, int]) -> None:
        self.queues = {partition: Parcel() for partition in offsets}
        self.standings = {partition: Standing(offset) for partition, offset in offsets.items()}

    def add(self, parcels: Mapping[int, Parcel], standings: Mapping[int, Standing]) -> None:
        self.standings |= standings
        for partition in standings:
            queue = self.queues.setdefault(partition, Parcel())
            if partition in parcels:
                queue.extend(parcels[partition])

    @property
    def offsets(self) -> dict[int, int]:
        """Of the first messages that have not been given."""
        return {
            partition: int(own.messages["offset"][0]) if len(own.messages) else self.standings[partition].read
            for partition, own in sorted(self.queues.items())
        }

    @property
    def lag(self) -> int:
        return sum(max(0, self.standings[partition].end - offset) for partition, offset in self.offsets.items())

    @property
    def at_end(self) -> bool:
        """Whether all that Kafka has is here."""
        return all(own.at_end for own in self.standings.values())

    def queued(self, partition: int) -> int:
        return int(self.queues[partition].messages["rows"].clip(1).sum())

    def take(self, rows: int, or_fewer: bool) -> Chunk | None:
        """The earliest whole messages with that many rows, as far as no busy partition may still bring earlier ones."""
        partitions = sorted(self.queues)
        heads = [self.queues[partition].messages[:rows] for partition in partitions]
        if not sum(sizes := list(map(len, heads))):
            return None
        times = np.concatenate(
            [_turns(self.queues[own].messages["time"][: rows + 2 * RUN])[:rows] for own in partitions]
        )
        order, limit = np.argsort(times, kind="stable"), len(times)
        ranks = np.argsort(order)
        for partition, size, stop in zip(partitions, sizes, np.cumsum(sizes), strict=True):
            if not (self.standings[partition].at_end or self.standings[partition].silent):
                limit = min(limit, ranks[stop - 1] + 1 if size else 0)
        counted = np.concatenate([own["rows"] for own in heads])[order[:limit]].clip(1).cumsum()
        if not limit or (counted[-1] < rows and not or_fewer):
            return None
        chosen = order[: min(limit, np.searchsorted(counted, rows) + 1)]
        counts = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[chosen], minlength=len(sizes))
        taken = [
            self.queues[partition].pop(count) for partition, count in zip(partitions, counts, strict=True) if count
        ]
        tables = by_schema([table for own in taken for table in own.tables])
        return Chunk(tables, [reject for own in taken for reject in own.rejects], len(chosen))
