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
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def aside(self) -> AbstractContextManager[Any]:
        """Work that is begun in this block runs beside the steps, on a stream of its own."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array if array.flags.writeable else array.copy()), self.device)

    def hand_over(self, *made_aside: Any) -> Callable[[], None]:
        """Gives what to call before using them. It holds up the steps' stream, and not the host."""
        if not self._stream:
            return lambda: None
        main = torch.cuda.current_stream(self.device)
        for each in made_aside:
            each.record_stream(main)  # or its memory could be given out again while a step still reads it
        return partial(main.wait_event, self._stream.record_event())

    def download(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Gives what to call for the values that it has now. That waits for no work which was begun later."""
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream(self.device).record_event() if self._stream else None

        def values() -> list[float]:
            if copied:
                copied.synchronize()
            return copy.tolist()

        return values
