"""Copies between the host and a GPU, arranged so that neither waits for the other. On a CPU nothing is copied."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batch.uploads import upload


class Transfers:
    """Uploads the next batch on a side stream while the current one trains, and downloads without blocking."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def side_stream(self) -> AbstractContextManager[Any]:
        """Returns a context in which GPU work is queued on the side stream, beside the training steps."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def upload(self, array: np.ndarray) -> Tensor:
        """Starts copying the array to the device, on the current stream."""
        return upload(torch.from_numpy(array if array.flags.writeable else array.copy()), self.device)

    def hand_over(self, *tensors: Any) -> Callable[[], None]:
        """Passes tensors from the side stream to the main one. Call the returned function before using them.

        That call makes the main stream wait for the uploads. It does not block the host.
        """
        if not self._stream:
            return lambda: None
        main_stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            tensor.record_stream(main_stream)  # or its memory could be given out again while a step still reads it
        return partial(main_stream.wait_event, self._stream.record_event())

    def download(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Starts copying the tensor's current values. The returned function waits only for that, and gives them."""
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream(self.device).record_event() if self._stream else None

        def values() -> list[float]:
            if copied:
                copied.synchronize()
            return copy.tolist()

        return values
