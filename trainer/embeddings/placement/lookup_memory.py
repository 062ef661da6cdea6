"""Estimates the memory that a step of a timeline model takes beside the tables.

Every event is looked up as a bag, so a step's embeddings can be larger than the tables. `train.accumulate` does not
divide them, as a step has one lookup and one update of the tables.
"""

from rich.filesize import decimal

from features.runtime.console import warn
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.placement.plan import TablePlan
from trainer.models.base import DenseModel

COPIES_ON_OWN_RANK = 7
"""A step's peak memory, with gradients and activations, over the size of its embeddings.

For DLRMv4's model with `recompute`, on a CPU and without the attention's own memory, it was measured as 6.8, and as
6.0 with `accumulate: 8`. Without `recompute` it is more.
"""
COPIES_ON_SHARD = 2
"""A shard pools its slots for the batches of all ranks, and torchrec may copy the result or its gradient once."""


def lookup_bytes(model: DenseModel, settings: TrainSpec, plan: TablePlan) -> list[int]:
    """Returns each rank's bytes for a step in which every row has a separate sequence of the greatest length."""
    assert model.sequencer
    layout, ranks = model.front.layout, plan.machine.ranks
    sequences = -(-settings.batch_size * settings.accumulate // ranks)
    events = sequences * max(map(model.sequencer.max_events, model.sequencer.feature_set.timelines))
    bags_per_slot = max(sequences, -(-events // min(layout.event_slot_counts.values())))
    columns = [COPIES_ON_OWN_RANK * len(layout.all_slot_names) * model.table_dim] * ranks
    for name, table in plan.tables.items():
        if ranks > 1 and table.sharding != "replicated":
            for rank, block in table.blocks:
                columns[rank] += COPIES_ON_SHARD * ranks * len(layout.slot_names_by_table[name]) * block.columns
    return [4 * bags_per_slot * count for count in columns]


def warn_if_lookups_may_not_fit(model: DenseModel, settings: TrainSpec, plan: TablePlan) -> None:
    """Warns if a GPU has no room for its tables and a step. It is no error, as the timelines may be shorter."""
    if not (model.sequencer and plan.torchrec and plan.machine.device == "cuda"):
        return
    memory = settings.memory or plan.machine.device_memory
    tables, lookups = max(zip(plan.bytes, lookup_bytes(model, settings, plan), strict=True), key=sum)
    if tables + lookups > memory:
        warn(
            f"with full timelines, a step may take {decimal(lookups)} on a GPU that has {decimal(tables)} of tables "
            f"and {decimal(memory)} in all. If it runs out of memory, lower train.batch_size or train.accumulate, "
            "or use more GPUs."
        )
