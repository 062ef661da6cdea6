"""Where tables go that are on servers or in files: each holder gets a run of whole buckets, by its memory."""

from collections.abc import Sequence
from itertools import accumulate

from rich.filesize import decimal

from features.config.feature_set import FeatureSet
from features.runtime.console import plural
from features.runtime.errors import RecmillError
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.blocks import Block
from trainer.embeddings.planning import MAP_BYTES, USABLE, Machine, Placement, TablePlan, row_bytes
from trainer.shard_planning.bucket_plan import DoesNotFit, TableBuckets, plan_shards, proportional_plan

RUNS = 1024
"""A table without a map is shared out in up to so many equal runs of rows."""


def plan_buckets(
    features: FeatureSet, dim: int, settings: TrainSpec, machine: Machine, servers: Sequence[int] = ()
) -> TablePlan:
    """`servers` are their memories. Without any, the ranks hold the tables."""
    heights, size, mapped = features.table_heights(), row_bytes(dim, settings), features.zch_tables()
    maps, host = MAP_BYTES * sum(heights[name] for name in mapped), machine.host_memory
    if maps > host * USABLE:
        raise RecmillError(
            f"Every trainer holds the ZCH maps, which take {decimal(maps)}, and has {decimal(host)}. Use fewer "
            "trainers on a machine, or hash_bucket_size for the largest tables."
        )
    runs = {name: mapped[name].layout.bucket_rows if name in mapped else -(-n // RUNS) for name, n in heights.items()}
    tables = [TableBuckets(-(-rows // runs[name]), runs[name] * size) for name, rows in heights.items()]
    rooms = [max(1, int(memory * USABLE)) for memory in servers or [host] * machine.ranks]
    try:
        counts = (proportional_plan if settings.table_files else plan_shards)(tables, rooms)
    except DoesNotFit as error:
        raise RecmillError(
            f"The tables do not fit on {plural(len(rooms), 'server')}, by {decimal(error.shortfall)}. With the "
            f"optimizer's state they take {decimal(sum(heights.values()) * size)}, in buckets of up to "
            f"{decimal(max(own.bucket_bytes for own in tables))} that cannot be cut, and the servers have "
            f"{decimal(sum(rooms))} for them.\nAdd servers, memory or zch.buckets, or set train.table_files."
        ) from None

    placed = {}
    for (name, rows), own in zip(heights.items(), counts, strict=True):
        edges = [min(rows, count * runs[name]) for count in accumulate(own, initial=0)]
        blocks = [Block(edges[n], edges[n + 1] - edges[n], 0, dim) for n in range(len(own))]
        held = [(holder, block) for holder, block in enumerate(blocks) if block.rows]
        placed[name] = Placement("by_bucket", False, held, [block.rows * size for block in blocks])
    return TablePlan(None, placed, machine, min(rooms), int(host * USABLE) - maps, len(servers))


def blocks_of(plan: TablePlan, holder: int) -> dict[str, Block]:
    return {name: block for name, own in plan.tables.items() for each, block in own.blocks if each == holder}
