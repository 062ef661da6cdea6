"""Splits the buckets of embedding tables among devices, in proportion to the devices' memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor

from features.runtime.errors import RecmillError
from features.runtime.sizes import size_text

BucketCounts = list[list[int]]
"""[tables][devices]: how many of the table's buckets the device holds."""


@dataclass(frozen=True)
class TableBuckets:
    """A table as `count` buckets that cannot be cut. A table that must stay whole is a single bucket."""

    count: int
    bucket_bytes: int


class DoesNotFit(RecmillError):
    """The model needs `shortfall` more bytes than the devices have."""

    def __init__(self, message: str, shortfall: int) -> None:
        super().__init__(message)
        self.shortfall = shortfall


def exact_shares(total: int, memories: Sequence[int]) -> list[Fraction]:
    """Splits `total` among devices in proportion to their memory, without rounding."""
    if min(memories, default=0) < 0 or not sum(memories):
        raise RecmillError("At least one device must have memory, and none can have less than 0.")
    return [Fraction(total * memory, sum(memories)) for memory in memories]


def proportional_plan(tables: Sequence[TableBuckets], memories: Sequence[int]) -> BucketCounts:
    """Rounds every share down, and gives a table's spare buckets to the devices that are owed the most bytes.

    Tables with large buckets go first, so that small buckets can even out the imbalance. For one table this is the
    method of largest remainders: 10 buckets on memories of 2, 1 and 1 give 5, 3 and 2. The plan may overfill a device.
    """
    shares = [exact_shares(table.count, memories) for table in tables]
    plan = [[floor(share) for share in table_shares] for table_shares in shares]
    devices = range(len(memories))
    owed_bytes = [Fraction(0)] * len(memories)
    for table, table_shares, counts in sorted(zip(tables, shares, plan, strict=True), key=lambda t: -t[0].bucket_bytes):
        for device in devices:
            owed_bytes[device] += (table_shares[device] - counts[device]) * table.bucket_bytes
        rounded_down = [device for device in devices if counts[device] < table_shares[device]]
        for device in sorted(rounded_down, key=lambda device: -owed_bytes[device])[: table.count - sum(counts)]:
            counts[device] += 1
            owed_bytes[device] -= table.bucket_bytes
    return plan


def plan_shards(tables: Sequence[TableBuckets], memories: Sequence[int], reserved: Sequence[int] = ()) -> BucketCounts:
    """Returns a plan in which no device gets more than its memory less its `reserved` bytes, or raises `DoesNotFit`.

    Where memory allows, a device's part of each table is within one bucket of its exact share, and its total bytes are
    within the size of the largest bucket of its exact share.
    """
    reserved = reserved or [0] * len(memories)
    capacities = [max(0, memory - taken) for memory, taken in zip(memories, reserved, strict=True)]
    total_bytes = sum(table.count * table.bucket_bytes for table in tables)
    largest_bucket = max((table.bucket_bytes for table in tables), default=0)
    plan = proportional_plan(tables, memories)
    by_device = zip(_loads(tables, plan, len(memories)), capacities, exact_shares(total_bytes, memories), strict=True)
    if all(load <= capacity and abs(load - share) <= largest_bucket for load, capacity, share in by_device):
        return plan

    from trainer.shard_planning.bin_packing import BinPacking  # scipy takes a while to load, and few plans need it

    shares = [exact_shares(table.count, memories) for table in tables]
    packing = BinPacking([table.bucket_bytes for table in tables], shares, capacities)
    if total_bytes <= sum(capacities):
        bounds = [[(floor(share), ceil(share)) for share in table_shares] for table_shares in shares]
        if fitting_plan := packing.most_even(bounds) or packing.nearest():
            return fitting_plan
    plan = packing.least_overfull() or plan
    loads = _loads(tables, plan, len(memories))
    excess = [max(0, load - capacity) for load, capacity in zip(loads, capacities, strict=True)]
    if not any(excess):
        return plan
    where = ", ".join(f"{size_text(size)} on device {device}" for device, size in enumerate(excess) if size)
    raise DoesNotFit(
        f"The model does not fit: it is {size_text(sum(excess))} short ({where}). Its tables take "
        f"{size_text(total_bytes)}, in buckets of up to {size_text(largest_bucket)} that cannot be cut, and the "
        f"devices have room for {size_text(sum(capacities))}. Add memory, or export at a lower precision.",
        sum(excess),
    )


def _loads(tables: Sequence[TableBuckets], plan: BucketCounts, device_count: int) -> list[int]:
    """The bytes that the plan puts on each device."""
    return [
        sum(table.bucket_bytes * counts[device] for table, counts in zip(tables, plan, strict=True))
        for device in range(device_count)
    ]
