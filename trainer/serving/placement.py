"""Which rows of which of a model's tables each device holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from features.config.feature_set import FeatureSet
from trainer.serving.precision import RowFormat
from trainer.serving.shard_plan import Buckets, DoesNotFit, plan_shards

KEY_BYTES = 8
TABLE_ALIGNMENT = 128  # fbgemm begins each table on a cache line
PLAIN_BUCKETS = 1024
"""A table without a map may be cut anywhere. It is planned as up to this many equal runs of rows."""
SMALL_BYTES, SMALL_SHARE = 16 * 2**20, 0.05
"""A table is small, and is not cut, if it is under both this size and this share of all tables."""


@dataclass(frozen=True)
class TablePlacement:
    rows: int
    bucket_rows: int
    row_bytes: int
    """With its padding and its key."""
    mapped: bool
    buckets: Sequence[int] = ()
    """On each device."""

    @property
    def bucket_count(self) -> int:
        return -(-self.rows // self.bucket_rows)

    @property
    def edges(self) -> list[int]:
        """Device `n` has the rows from `edges[n]` up to `edges[n + 1]`."""
        return [min(self.rows, count * self.bucket_rows) for count in accumulate(self.buckets, initial=0)]

    def span(self, device: int) -> range:
        return range(*self.edges[device : device + 2])


@dataclass(frozen=True)
class Placement:
    memories: Sequence[int]
    tables: dict[str, TablePlacement]
    dense_device: int
    dense_bytes: int

    def bytes_on(self, device: int) -> int:
        sizes = [len(own.span(device)) * own.row_bytes for own in self.tables.values()]
        return sum(sizes) + TABLE_ALIGNMENT * sum(map(bool, sizes)) + self.dense_bytes * (device == self.dense_device)

    def summary(self) -> dict[str, Any]:
        devices = range(len(self.memories))
        tables = {
            name: {
                "buckets": list(own.buckets),
                "rows": [len(own.span(device)) for device in devices],
                "bytes": [len(own.span(device)) * own.row_bytes for device in devices],
                "zch": own.mapped,
            }
            for name, own in self.tables.items()
        }
        return {
            "buckets": [sum(own.buckets[device] for own in self.tables.values() if own.mapped) for device in devices],
            "bytes": [self.bytes_on(device) for device in devices],
            "memory": list(self.memories),
            "tables": tables,
            "dense": {"device": self.dense_device, "bytes": self.dense_bytes},
        }


def place(features: FeatureSet, form: RowFormat, dense_bytes: int, memories: Sequence[int]) -> Placement:
    """The dense part goes to the device with the most memory."""
    layouts = {name: spec.layout for name, spec in features.zch_tables().items()}
    tables = {
        name: TablePlacement(
            rows,
            layouts[name].bucket_rows if name in layouts else -(-rows // PLAIN_BUCKETS),
            form.bytes_in_a_shard + KEY_BYTES * (name in layouts),
            name in layouts,
        )
        for name, rows in features.table_heights().items()
    }
    largest = max(range(len(memories)), key=memories.__getitem__)
    reserved = [TABLE_ALIGNMENT * len(tables) + dense_bytes * (device == largest) for device in range(len(memories))]
    if 0 < memories[largest] < reserved[largest]:
        raise DoesNotFit(
            f"The model does not fit: its dense part alone needs {reserved[largest]:,} bytes of one device.",
            reserved[largest] - memories[largest],
        )
    sizes = {name: own.rows * own.row_bytes for name, own in tables.items()}

    def planned(whole_below: float) -> Placement:
        units = {
            name: Buckets(1, sizes[name])
            if sizes[name] < whole_below
            else Buckets(own.bucket_count, own.bucket_rows * own.row_bytes)
            for name, own in tables.items()
        }
        placed = {}
        for (name, own), counts in zip(tables.items(), plan_shards([*units.values()], memories, reserved), strict=True):
            buckets = [count * (own.bucket_count // units[name].count) for count in counts]
            placed[name] = TablePlacement(own.rows, own.bucket_rows, own.row_bytes, own.mapped, buckets)
        return Placement(memories, placed, largest, dense_bytes)

    try:
        return planned(min(SMALL_BYTES, SMALL_SHARE * sum(sizes.values())))
    except DoesNotFit:
        return planned(0)
