"""Where each table goes: torchrec's planner, within the pipeline file's constraints and each rank's memory."""

from dataclasses import dataclass
from typing import Any

import torch
from rich import box
from rich.filesize import decimal
from rich.table import Table
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams, ShardingPlan
from torchrec.optim import RowWiseAdagrad

from features.config.feature_set import FeatureSet
from features.runtime.console import console, plural, say
from features.runtime.errors import RecmillError
from trainer.batch.columns import needs_bag_weights
from trainer.batch.input_layout import InputLayout
from trainer.config.sections.optimizers import BY_ROW, BY_VALUE
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.blocks import Block

USABLE = 0.8
"""The rest of a rank's memory is for batches and the dense model."""
MAP_BYTES = 28
"""For each row of a ZCH table, on every rank: its key in up to three maps, and its marks."""
TORCHREC_NAMES = {
    "table_wise": "table_wise",
    "row_wise": "row_wise",
    "column_wise": "column_wise",
    "replicated": "data_parallel",
}


class Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        """torchrec withholds row-wise bags from a CPU, where they work."""
        return list(TORCHREC_NAMES.values())


@dataclass(frozen=True)
class Machine:
    """What each rank has, in bytes."""

    device: str
    ranks: int
    local_ranks: int
    host_memory: int
    device_memory: int


@dataclass(frozen=True)
class Placement:
    sharding: str
    cached: bool
    blocks: list[tuple[int, Block]]
    """Each with its rank."""
    bytes: list[int]
    """On each rank's device, with the optimizer's state."""


@dataclass(frozen=True)
class TablePlan:
    torchrec: ShardingPlan | None
    """None for tables on servers or in files."""
    tables: dict[str, Placement]
    machine: Machine
    room: int
    """For tables, on each rank's device."""
    host_room: int
    servers: int = 0
    """If there are any, blocks and bytes are theirs and not the ranks'."""

    @property
    def fits_twice(self) -> bool:
        """Whether each rank's host has room for a copy, from which a checkpoint is written while training goes on."""
        cached = any(own.cached for own in self.tables.values())
        return (
            bool(self.torchrec)
            and not cached
            and max(self.bytes) * (2 if self.machine.device == "cpu" else 1) <= self.host_room
        )

    @property
    def bytes(self) -> list[int]:
        return [sum(own) for own in zip(*(each.bytes for each in self.tables.values()), strict=True)]


def bags_of(features: FeatureSet, dim: int, settings: TrainSpec) -> EmbeddingBagCollection:
    """Tables are numbered, as a feature may be named like an attribute of a module: `type`, `items`, `train`."""
    kind, heights = DataType.FP16 if settings.table_precision == "fp16" else DataType.FP32, features.table_heights()
    tables = [
        EmbeddingBagConfig(
            name=f"t{n}", feature_names=names, num_embeddings=heights[table], embedding_dim=dim, data_type=kind
        )
        for n, (table, names) in enumerate(InputLayout(features).slot_names_by_table.items())
    ]
    weighted = any(needs_bag_weights(features.features[name]) for names in features.tables.values() for name in names)
    return EmbeddingBagCollection(tables, is_weighted=weighted, device=torch.device("meta"))


def row_bytes(columns: int, settings: TrainSpec) -> int:
    state = sum(4 if kind == BY_ROW else 4 * columns for kind in settings.sparse_optimizer.state.values())
    return columns * (2 if settings.table_precision == "fp16" else 4) + state


def check_settings(features: FeatureSet, settings: TrainSpec, device: str) -> None:
    optimizer = settings.sparse_optimizer
    if (device == "cpu" or settings.has_external_tables) and not optimizer.stateless_when_idle:
        raise RecmillError(
            f"train.sparse_optimizer.type: fbgemm has {optimizer.type} only for a GPU. On a CPU, use adagrad, "
            "rowwise_adagrad or sgd."
        )
    for name in features.tables:
        table = settings.table(name)
        replicated = (table.sharding or settings.sharding) == "replicated"
        if table.kernel == "uvm_cached" and (device == "cpu" or replicated):
            raise RecmillError(
                f"train.tables.{name}.kernel: uvm_cached needs a GPU, and a table that is not replicated."
            )
        if replicated and not _can_replicate(settings):
            raise RecmillError(
                f"Table {name} can be replicated only in fp32, and with adagrad, rowwise_adagrad or sgd."
            )
        if table.frozen and not optimizer.stateless_when_idle:
            raise RecmillError(f"train.tables.{name}.frozen needs adagrad, rowwise_adagrad or sgd as sparse optimizer.")


def _can_replicate(settings: TrainSpec) -> bool:
    return settings.sparse_optimizer.stateless_when_idle and settings.table_precision == "fp32"


def _constraints(name: str, rows: int, dim: int, settings: TrainSpec, ranks: int) -> ParameterConstraints:
    table, optimizer = settings.table(name), settings.sparse_optimizer
    chosen, cached = "table_wise" if ranks == 1 else table.sharding or settings.sharding, table.kernel == "uvm_cached"
    # Cut by columns, an optimizer that looks at a whole row would see only a part of it, and train another model.
    free = ["table_wise", "row_wise", *["column_wise"] * (optimizer.type in ("sgd", "adagrad", "adam"))]
    allowed = [*free, *["replicated"] * (_can_replicate(settings) and not cached)] if chosen == "auto" else [chosen]
    if -(-rows // ranks) * (ranks - 1) >= rows:  # the last rank would get no rows, on which fbgemm fails
        allowed = [each for each in allowed if each != "row_wise"] or ["table_wise"]
    widths = [width for width in range(4, dim + 1, 4) if dim % width == 0 and dim // width >= min(ranks, dim // 4)]
    return ParameterConstraints(
        sharding_types=[TORCHREC_NAMES[each] for each in allowed],
        # With the dense kernel the fused optimizer never runs. Only replicated tables, which have their own, take it.
        compute_kernels=["fused_uvm_caching" if cached else "fused", *["dense"] * ("replicated" in allowed)],
        min_partition=max(widths) if chosen == "column_wise" else None,
        cache_params=CacheParams(load_factor=table.cache_share) if cached else None,
    )


def plan_tables(features: FeatureSet, dim: int, settings: TrainSpec, machine: Machine) -> TablePlan:
    check_settings(features, settings, machine.device)
    heights, ranks, on_cpu = features.table_heights(), machine.ranks, machine.device == "cpu"
    maps = MAP_BYTES * sum(heights[name] for name in features.zch_tables())
    memory = settings.memory or machine.device_memory
    host_room = int((memory if on_cpu else machine.host_memory) * USABLE) - maps
    room = host_room if on_cpu else int(memory * USABLE)

    bags, state = bags_of(features, dim, settings), list(settings.sparse_optimizer.state.values())
    like = {0: torch.optim.SGD, 1: torch.optim.Adagrad, 2: torch.optim.Adam}[state.count(BY_VALUE)]
    for weight in bags.parameters():  # by this the planner reckons the optimizer's state
        weight._optimizer_classes = [RowWiseAdagrad if state == [BY_ROW] else like]
    planner = EmbeddingShardingPlanner(
        Topology(ranks, machine.device, max(1, room), max(1, host_room), local_world_size=machine.local_ranks),
        -(-settings.batch_size * settings.accumulate // ranks),
        storage_reservation=FixedPercentageStorageReservation(0.0),
        constraints={
            f"t{n}": _constraints(name, heights[name], dim, settings, ranks) for n, name in enumerate(heights)
        },
        stats=[],
        debug=False,
    )
    try:
        chosen = planner.plan(torch.nn.ModuleDict({"bags": bags}), [Sharder()])
        placed = zip(heights.items(), (chosen.plan["bags"][f"t{n}"] for n in range(len(heights))), strict=True)
        plan = TablePlan(
            chosen,
            {name: _placement(name, rows, dim, own, settings, ranks) for (name, rows), own in placed},
            machine,
            room,
            host_room,
        )
    except PlannerError:
        plan = None
    if plan is None or max(plan.bytes) > room:
        rows, name = max((rows, name) for name, rows in heights.items())
        size, held = row_bytes(dim, settings), f", beside {decimal(maps)} of ZCH maps" * bool(maps and on_cpu)
        raise RecmillError(
            f"The tables do not fit on {machine.device}. With the optimizer's state they take "
            f"{decimal(sum(heights.values()) * size)}, and each of {plural(ranks, 'rank')} has "
            f"{decimal(max(0, room))} of its {decimal(memory)} for them{held}. The largest is that of {name}, with "
            f"{rows:,} rows: {decimal(rows * size)}.\n"
            "Use more machines, smaller tables, table_precision: fp16 or rowwise_adagrad, or loosen train.sharding. Or "
            "keep them on disk with train.table_files, or on servers with train.hybrid."
        )
    # fbgemm keeps all of a rank's tables in one buffer.
    values = [
        sum(b.rows * b.columns for own in plan.tables.values() for r, b in own.blocks if r == rank)
        for rank in range(ranks)
    ]
    if (
        on_cpu
        and (settings.sparse_optimizer.type, settings.table_precision) == ("rowwise_adagrad", "fp32")
        and max(values) >= 2**30
    ):
        raise RecmillError(
            "On a CPU, fbgemm 1.8's row-wise Adagrad updates the wrong rows once a rank has over 4 GiB of tables. "
            "Use more ranks, train.table_files or train.hybrid, or set train.sparse_optimizer.type to adagrad or sgd."
        )
    return plan


def _placement(name: str, rows: int, dim: int, chosen: Any, settings: TrainSpec, ranks: int) -> Placement:
    sharding = next(ours for ours, theirs in TORCHREC_NAMES.items() if theirs == chosen.sharding_type)
    if sharding == "replicated":
        blocks = [(rank, Block(0, rows, 0, dim)) for rank in range(ranks)]
    else:
        blocks = [
            (
                each.placement.rank(),
                Block(each.shard_offsets[0], each.shard_sizes[0], each.shard_offsets[1], each.shard_sizes[1]),
            )
            for each in chosen.sharding_spec.shards
            if each.shard_sizes[0]
        ]
    cached = chosen.compute_kernel == "fused_uvm_caching"
    share = settings.table(name).cache_share if cached else 1
    sizes = [sum(b.rows * row_bytes(b.columns, settings) for own, b in blocks if own == rank) for rank in range(ranks)]
    return Placement(sharding, cached, blocks, [int(size * share) for size in sizes])


def show_plan(plan: TablePlan, folder: str | None) -> None:
    """`folder` is that of the tables' files."""
    count, kind = len(plan.bytes), "server" if plan.servers else "rank"
    if count > 1:
        table = Table("table", "sharding", f"{kind}s", "memory", box=box.SIMPLE_HEAD, show_edge=False)
        for name, own in plan.tables.items():
            holders = sorted({rank for rank, _ in own.blocks})
            where = "all" if len(holders) == count else ", ".join(map(str, holders))
            table.add_row(name, own.sharding + ", cached" * own.cached, where, decimal(sum(own.bytes)))
        console.print(table)
    each = ", ".join(map(decimal, plan.bytes)) if count <= 8 else f"up to {decimal(max(plan.bytes))}"
    who = f"{plural(plan.machine.ranks, 'rank')} on {plan.machine.device}"
    who += f", and {plural(count, kind)}" * bool(plan.servers)
    room = (
        f"in sparse files in {folder}"
        if folder
        else f"of {'at least ' * bool(plan.servers)}{decimal(plan.room)} a {kind}"
    )
    say(f"{who}: tables and their optimizer's state take {each}, {room}.")
