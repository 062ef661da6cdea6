"""Arrays into torchrec's tensors, with no Python lists of values on the way."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch as TorchrecBatch

from trainer.batch.packed import Packed


def share(rows: int, rank: int, ranks: int) -> tuple[slice, int]:
    """A rank's rows of a global batch, and the size that every rank pads its own to."""
    size = -(-rows // ranks)
    return slice(min(rank * size, rows), min((rank + 1) * size, rows)), size


def padded(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    """Always a copy, so that torch may have it."""
    return (
        np.concatenate([values, np.full(size - len(values), filler, values.dtype)])
        if size > len(values)
        else values.copy()
    )


def jagged(packed: Packed, upload: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy) -> KeyedJaggedTensor:
    """It knows its lengths by key, so nothing has to ask a device for them."""
    bounds = packed.bounds.tolist()
    return KeyedJaggedTensor(
        keys=packed.fields,
        values=upload(packed.ids),
        offsets=upload(packed.offsets),
        weights=None if packed.weights is None else upload(packed.weights),
        stride=len(packed),
        length_per_key=[stop - start for start, stop in pairwise(bounds)],
        offset_per_key=bounds,
    )


@dataclass
class Batch(TorchrecBatch):
    """What `recmill.read` gives. docs/training.md describes the fields."""

    dense_features: torch.Tensor
    sparse_features: KeyedJaggedTensor
    labels: torch.Tensor
    weights: torch.Tensor
    row_ids: torch.Tensor
    all_labels: dict[str, torch.Tensor]
    day: date
    position: int
    new_rows: dict[str, torch.Tensor] = field(default_factory=dict)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._with(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._with(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        self._with(lambda tensor: tensor.record_stream(stream))

    def _with(self, change: Callable[[Any], Any]) -> "Batch":
        plain = {
            name: change(getattr(self, name))
            for name in ("dense_features", "sparse_features", "labels", "weights", "row_ids")
        }
        named: dict[str, Any] = {
            name: {k: change(own) for k, own in getattr(self, name).items()} for name in ("all_labels", "new_rows")
        }
        return replace(self, **plain, **named)
