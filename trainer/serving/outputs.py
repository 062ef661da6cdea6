"""Takes examples through an export's tables and a dense part, in batches."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from features.runtime.errors import BadValues
from trainer.batch.feature_batch import FeatureBatch, look_up_keys
from trainer.batch.input_layout import InputLayout
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.models.base import RankingModel
from trainer.serving.tables import Tables


def model_inputs(
    examples: FeatureBatch, layout: InputLayout, tables: Tables, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Embeddings [rows, slots, dim], and numbers."""
    counts = (len(examples.bags[name]) > 1 for name in layout.slot_counts)
    places, spread = _places(len(examples), tuple(layout.slot_counts.values()), *counts), layout.expand_steps(examples)
    embeddings = tables.pooled(spread.bags).index_select(0, places.to(device))
    return embeddings.view(len(examples), len(layout.row_slot_names), -1), torch.from_numpy(spread.numbers).to(device)


def computed(
    examples: FeatureBatch, model: RankingModel, tables: Tables, function: Callable[..., Tensor], device: torch.device
) -> Tensor:
    """What `function` makes of embeddings, numbers and any histories."""
    layout, size = model.front.layout, model.front.layout.scoring_batch_size
    if not (model.reading and examples.timelines):
        if len(examples) <= size:
            return function(*model_inputs(examples, layout, tables, device))
        batches = (examples[start : start + size] for start in range(0, len(examples), size))
        return torch.cat([function(*model_inputs(own, layout, tables, device)) for own in batches])

    examples = examples.broadcast_bags()
    sequences, found, order = model.reading.group_rows(examples, layout.number_widths), [], []
    for rows, timelines in map(sequences.select, sequences.scoring_passes()):
        histories = []
        for events in timelines.values():
            bags = look_up_keys(events.events, model.reading.features, tables.maps).bags
            vectors = tables.pooled(bags).unflatten(0, (len(bags), len(events.times)))
            histories.append(
                TimelineTensors.from_batch(events, lambda own: torch.from_numpy(own).to(device)).with_embeddings(
                    vectors.unbind()
                )
            )
        found.append(function(*model_inputs(examples.take(rows), layout, tables, device), *histories))
        order.append(rows)
    return torch.cat(found)[torch.from_numpy(np.concatenate(order).argsort())]


@torch.inference_mode()
def outputs_of(
    examples: FeatureBatch, model: RankingModel, tables: Tables, dense: Callable[..., Tensor], device: torch.device
) -> np.ndarray:
    # The program in an export of version 2 gives [rows].
    outputs = computed(examples, model, tables, dense, device).cpu().numpy().reshape(len(examples), -1)
    if not (scored := np.isfinite(outputs)).all():
        fix = "Their numbers are too large for the model."
        raise BadValues("the model", "rows have no score", np.flatnonzero(~scored.all(1)), len(outputs), None, fix)
    return outputs


@lru_cache(16)
def _places(rows: int, slots: tuple[int, ...], *each_its_own: bool) -> Tensor:
    """Where each row's sum for each slot lies among `Tables.pooled`, row after row."""
    counts = np.where(each_its_own, rows, 1).repeat(slots)
    return torch.from_numpy(np.cumsum(counts) - counts + np.arange(rows)[:, None] * (counts > 1)).flatten()
