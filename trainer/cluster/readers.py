"""Remote readers: Ray tasks that each read a window of the plan and give its rows, decoded and in their final order.

They keep no state, so Ray runs the task of a lost worker again. Rank 0 starts them, and broadcasts their results.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from features.runtime.errors import RecmillError
from trainer.config.sections.train import ReadersSpec
from trainer.data.pool import RowPool
from trainer.data.pool_reader import EpochReadSpec, read_window
from trainer.data.read_plan import Window

RETRIES = 3
MAX_WAIT_SHARE = 0.02
"""Trainers that wait for more than this share of their time get more readers."""


def next_reader_count(count: int, wait_share: float, ready_windows: int, spec: ReadersSpec) -> int:
    """Returns how many windows to read at a time: more if training waited, and fewer if two lay ready unused."""
    if wait_share > MAX_WAIT_SHARE:
        return min(spec.most, count + max(1, round(count * wait_share)))
    return max(spec.least, count - 1 if ready_windows >= 2 else count)


class RemoteReaders:
    """`PoolReaders` that adapt their number to how long training waits. `broadcast` is that of `RayContext`."""

    def __init__(
        self, spec: ReadersSpec, timeout_seconds: float, is_rank0: bool, broadcast: Callable[[list[Any]], list[Any]]
    ) -> None:
        self.spec, self.timeout_seconds = spec, timeout_seconds
        self.is_rank0, self.broadcast = is_rank0, broadcast
        self.count = self.peak_count = spec.least
        self._task = ray.remote(num_cpus=1, max_retries=RETRIES)(read_window)

    def read_pools(self, spec: EpochReadSpec, windows: Sequence[Window]) -> Generator[RowPool, None, None]:
        """Yields a sealed pool for each window. Every rank must call it, and take the same pools."""
        unstarted = deque(windows if self.is_rank0 else ())
        running = deque[Any]()
        spec_reference = ray.put(spec) if unstarted else None
        last_arrival = None

        def start_tasks() -> None:
            while unstarted and len(running) < self.count:
                running.append(self._task.remote(spec_reference, unstarted.popleft()))

        try:
            for window in windows:
                start_tasks()
                wait_start = time.monotonic()
                (reference,) = self.broadcast([running.popleft()] if self.is_rank0 else [])
                pool = RowPool.from_contents(spec.layout, _get_contents(reference, window, self.timeout_seconds))
                arrival = time.monotonic()
                if last_arrival and unstarted:  # the wait for the first window says nothing about the pace
                    ready = ray.wait(list(running), num_returns=len(running), timeout=0)[0] if running else []
                    wait_share = (arrival - wait_start) / (arrival - last_arrival)
                    self.count = next_reader_count(self.count, wait_share, len(ready), self.spec)
                    self.peak_count = max(self.peak_count, self.count)
                last_arrival = arrival
                start_tasks()
                yield pool
        finally:
            for reference in running:
                ray.cancel(reference)

    def usage(self) -> dict[str, float]:
        """Returns the last and the greatest number of readers."""
        return {"readers": self.count, "readers_max": self.peak_count}


def _get_contents(reference: Any, window: Window, seconds: float) -> Any:
    try:
        return ray.get(reference, timeout=seconds)
    except GetTimeoutError:
        raise RecmillError(
            f"No reader has given its part of {window.groups[0].segment.day} after {seconds:g} s. Each needs a CPU "
            "that is free in Ray. Add machines, or raise train.ray.wait_minutes."
        ) from None
    except RayTaskError as error:
        raise (error.cause if isinstance(error.cause, RecmillError | OSError) else error) from None
    except RayError as error:
        raise RecmillError(
            f"The reader of {window.groups[0].segment.day} was lost {RETRIES + 1} times, perhaps for want of memory: "
            f"{str(error).strip().splitlines()[0]}"
        ) from None
