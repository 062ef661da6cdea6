"""Takes rows and their timelines' events through the tables, on every rank in step.

The tables pool bags, the same number for each of their keys. An event is a bag, and a field's events are dealt over a
few keys, so a batch is padded only to a whole number of those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batch.bags import Bags
from trainer.batch.columns import has_weights
from trainer.batch.feature_batch import FeatureBatch, look_up_keys
from trainer.batch.input_layout import InputLayout
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import to_keyed_jagged
from trainer.batch.timelines.sequences import TimelineBatch, TimelineSequences
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.embeddings.oov_training import as_known
from trainer.loop.train_step import TrainStep

NO_BAGS = Bags(np.zeros(0, np.int64), np.zeros(1, np.int64))


def stride_for(layout: InputLayout, sequences: TimelineSequences, shares: Sequence[np.ndarray]) -> int:
    """How many bags each key needs on any rank."""
    lanes = min(layout.event_slot_counts.values())
    return max(max(1, rows, -(-events // lanes)) for rows, events in map(sequences.count_rows_and_events, shares))


@dataclass(frozen=True)
class Lookup:
    layout: InputLayout
    sent: Any
    numbers: Tensor
    histories: list[tuple[list[str], TimelineTensors]]
    """Each with its fields that have tables."""

    @classmethod
    def of(cls, learner: TrainStep, rows: FeatureBatch, timelines: dict[str, TimelineBatch], stride: int) -> "Lookup":
        layout, features, upload = learner.layout, learner.features, learner.transfers.upload
        maps = learner.owners
        padded = layout.expand_steps(rows.padded(stride))
        bags = {
            name: as_known(own, learner.tables[features.table_of(name)])
            for events in timelines.values()
            for name, own in look_up_keys(events.events, features, maps).bags.items()
        }
        bags = padded.bags | {
            name: bags.get(name, NO_BAGS).padded(n * stride) for name, n in layout.event_slot_counts.items()
        }
        weighted = any(has_weights(features.features[name]) for name in bags)
        packed = PackedBatch.pack(
            FeatureBatch({name: bags[name] for name in layout.all_slot_counts}, padded.numbers), weighted, False
        )
        sent = learner.sharded.send(to_keyed_jagged(replace(packed, keys=layout.all_slot_names), upload))
        histories = [(list(own.events.bags), TimelineTensors.from_batch(own, upload)) for own in timelines.values()]
        return cls(layout, sent, upload(padded.numbers), histories)

    @property
    def tensors(self) -> list[Any]:
        return [
            *self.sent,
            self.numbers,
            *(t for _, own in self.histories for t in (own.numbers, own.times, own.row_times)),
        ]

    def inputs(self, pooled: Tensor) -> tuple[Tensor, list[TimelineTensors]]:
        """The rows' embeddings, with the padding, and the histories."""
        slots = self.layout.all_slot_counts
        parts = dict(zip(slots, pooled.split(list(slots.values()), 1), strict=True))
        histories = [
            own.with_embeddings([parts[name].transpose(0, 1).flatten(0, 1)[: len(own.times)] for name in names])
            for names, own in self.histories
        ]
        return torch.cat([pooled[:, :0], *(parts[name] for name in self.layout.slot_counts)], 1), histories


@torch.no_grad()
def computed(learner: TrainStep, rows: FeatureBatch, function: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
    """What `function` makes of embeddings, numbers and histories, for all rows and on every rank."""
    ranks, reading = learner.ranks, learner.model.reading
    assert reading
    sequences, found = (
        reading.group_rows(rows, learner.layout.number_widths),
        torch.zeros(len(rows), *shape, device=ranks.device),
    )
    passes = sequences.scoring_passes(ranks.count)
    for shares in (passes[first : first + ranks.count] for first in range(0, len(passes), ranks.count)):
        own, events = sequences.select(shares[ranks.rank])
        lookup = Lookup.of(learner, rows.take(own), events, stride_for(learner.layout, sequences, shares))
        embeddings, histories = lookup.inputs(learner.sharded.pooled(lookup.sent))
        if len(own):
            found[torch.from_numpy(own)] = function(embeddings[: len(own)], lookup.numbers[: len(own)], *histories)
    learner.sharded.set_step(learner.steps)  # fbgemm counts every forward pass as a step
    return ranks.add_up(found)
