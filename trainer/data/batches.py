"""Arrays into torchrec's tensors, with no Python lists of values on the way."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch as TorchrecBatch

from trainer.examples import Examples


def share(rows: int, rank: int, ranks: int) -> tuple[slice, int]:
    """A rank's rows of a global batch, and the size that every rank pads its own to."""
    size = -(-rows // ranks)
    return slice(min(rank * size, rows), min((rank + 1) * size, rows)), size


def padded(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    """Always a copy, so that torch may have it."""
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), filler, values.dtype)])


def jagged(examples: Examples, size: int) -> KeyedJaggedTensor:
    """With empty bags up to `size` rows."""
    bags = examples.bags.values()
    weighted = any(bag.weights is not None for bag in bags)
    weights = [np.ones(len(bag.ids), np.float32) if bag.weights is None else bag.weights for bag in bags if weighted]
    lengths = np.zeros((len(bags), size), np.int64)
    for own, bag in zip(lengths, bags, strict=True):
        np.subtract(bag.offsets[1:], bag.offsets[:-1], out=own[: len(examples)])
    return KeyedJaggedTensor(
        keys=list(examples.bags),
        values=torch.from_numpy(np.concatenate([np.empty(0, np.int64), *(bag.ids for bag in bags)])),
        lengths=torch.from_numpy(lengths.ravel()),
        weights=torch.from_numpy(np.concatenate(weights)) if weights else None,
        stride=size,
        length_per_key=[len(bag.ids) for bag in bags],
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
