"""Shares tables' buckets among devices in proportion to their memory. This is arithmetic alone, and needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor

from features.runtime.errors import RecmillError
from features.runtime.sizes import size_text

Counts = list[list[int]]
"""For each table, the buckets on each device."""


@dataclass(frozen=True)
class Buckets:
    """A table as the planner sees it. One that is to stay whole is a single bucket."""

    count: int
    bytes: int
    """Of one bucket."""


class DoesNotFit(RecmillError):
    def __init__(self, message: str, shortfall: int) -> None:
        super().__init__(message)
        self.shortfall = shortfall


def shares(total: int, memories: Sequence[int]) -> list[Fraction]:
    if min(memories, default=0) < 0 or not sum(memories):
        raise RecmillError("At least one device must have memory, and none can have less than 0.")
    return [Fraction(total * memory, sum(memories)) for memory in memories]


def loads(tables: Sequence[Buckets], counts: Counts, devices: int) -> list[int]:
    return [sum(table.bytes * own[n] for table, own in zip(tables, counts, strict=True)) for n in range(devices)]


def in_proportion(tables: Sequence[Buckets], memories: Sequence[int]) -> Counts:
    """Every share is rounded down, and a table's spare buckets go to the devices that are owed the most bytes.

    Large buckets go first, so that small ones can even out what they leave. For one table this is the method of largest
    remainders: 10 buckets on memories of 2, 1 and 1 give 5, 3 and 2.
    """
    exact = [shares(table.count, memories) for table in tables]
    counts, owed = [[floor(share) for share in own] for own in exact], [Fraction(0)] * len(memories)
    for number in sorted(range(len(tables)), key=lambda number: -tables[number].bytes):
        table, own = tables[number], counts[number]
        owed = [
            debt + (share - count) * table.bytes for debt, share, count in zip(owed, exact[number], own, strict=True)
        ]
        short = [device for device, count in enumerate(own) if count < exact[number][device]]
        for device in sorted(short, key=lambda device: -owed[device])[: table.count - sum(own)]:
            own[device] += 1
            owed[device] -= table.bytes
    return counts


def plan_shards(tables: Sequence[Buckets], memories: Sequence[int], reserved: Sequence[int] = ()) -> Counts:
    """No device gets more than its memory, less what is `reserved` on it.

    As far as that allows, each is within one bucket of its share of every table, and within the largest bucket of its
    share of all bytes.
    """
    rooms = [max(0, memory - taken) for memory, taken in zip(memories, reserved or [0] * len(memories), strict=True)]
    total = sum(table.count * table.bytes for table in tables)
    counts, largest = in_proportion(tables, memories), max((table.bytes for table in tables), default=0)
    placed = zip(loads(tables, counts, len(rooms)), rooms, shares(total, memories), strict=True)
    if all(load <= room and abs(load - share) <= largest for load, room, share in placed):
        return counts

    from trainer.serving.packing import Packing  # scipy takes a while to load, and few plans need it

    exact = [shares(table.count, memories) for table in tables]
    packing = Packing([table.bytes for table in tables], exact, rooms)
    if total <= sum(rooms):
        rounded = [[(floor(share), ceil(share)) for share in own] for own in exact]
        if found := packing.most_even(rounded) or packing.nearest():
            return found
    counts = packing.least_overfull() or counts
    lacking = [max(0, load - room) for load, room in zip(loads(tables, counts, len(rooms)), rooms, strict=True)]
    if not any(lacking):
        return counts
    where = ", ".join(f"{size_text(size)} on device {device}" for device, size in enumerate(lacking) if size)
    raise DoesNotFit(
        f"The model does not fit: it is {size_text(sum(lacking))} short ({where}). Its tables take {size_text(total)}, "
        f"in buckets of up to {size_text(largest)} that cannot be cut, and the devices have room for "
        f"{size_text(sum(rooms))}. Add memory, or export at a lower precision.",
        sum(lacking),
    )
