"""This process's place among the ranks of a job, and the collective operations between them."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from features.runtime.errors import RecmillError

Value = TypeVar("Value")

COLLECTIVE_TIMEOUT = timedelta(hours=12)
"""Long enough to wait for a busy rank, such as rank 0 while it exports. Heartbeats find a dead one much sooner."""


class Ranks:
    """Collective operations, which every rank must call in the same order. With one rank they do nothing.

    Python objects and CPU tensors go through gloo, whatever the training device is.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self.local_count = min(int(os.environ.get("LOCAL_WORLD_SIZE", self.count)), self.count)
        """How many ranks share this machine."""
        self.on_failure: Callable[[str], None] = lambda _: None
        """Called with the cause when this rank or another fails."""
        self.expects_heartbeats = True
        """Switch it off while a rank may hold the GIL for long, and so send none."""
        self._group = self._background_group = None
        if self.count > 1:
            self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            self._background_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    @property
    def is_rank0(self) -> bool:
        """Whether this is the rank that prints, logs and publishes."""
        return self.rank == 0

    def run_on_rank0(self, function: Callable[[], Value]) -> Value:
        """Calls the function on rank 0 alone. Every rank gets its result, or raises its `RecmillError`."""
        if self.count == 1:
            return function()
        message: list[Any] = [None, None]
        if self.is_rank0:
            try:
                message = [cloudpickle.dumps(function()), None]
            except RecmillError as error:
                message = [None, str(error)]
        dist.broadcast_object_list(message, 0, self._group)
        pickled_result, error_text = message
        if error_text is not None:
            raise RecmillError(error_text)
        return cloudpickle.loads(pickled_result)

    def all_gather(self, value: Value, in_background: bool = False) -> list[Value]:
        """Returns every rank's value, in rank order. One other thread may gather at the same time, `in_background`."""
        if self.count == 1:
            return [value]
        values = [value] * self.count
        dist.all_gather_object(values, value, self._background_group if in_background else self._group)
        return values

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self.all_gather(None)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums the tensor over the ranks, in place, and returns it."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self._group if tensor.device.type == "cpu" else None)
        return tensor

    def all_to_all(self, tensor: torch.Tensor, send_counts: list[int], receive_counts: list[int]) -> torch.Tensor:
        """Sends rank r the next `send_counts[r]` rows of a CPU tensor. Returns the rows received, in rank order."""
        if self.count == 1:
            return tensor
        received = tensor.new_empty(sum(receive_counts), *tensor.shape[1:])
        dist.all_to_all_single(received, tensor.contiguous(), receive_counts, send_counts, self._group)
        return received

    def any_of(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether some rank has it set. It goes by the CPU, so no rank waits for its GPU."""
        if self.count == 1:
            return list(flags)
        return self.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def close(self) -> None:
        """Drops the gloo groups, so that their threads can end."""
        self._group = self._background_group = None
