"""Remote readers: Ray tasks that each read a window of the plan and give its rows, decoded and in their final order.

They keep no state, so Ray runs the task of a lost worker again. The first rank starts them, and shares what they give.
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
HUNGRY = 0.02
"""Trainers that wait for more than this share of their time get more readers."""


def next_count(count: int, wait_share: float, ready: int, spec: ReadersSpec) -> int:
    """How many windows to have under way, given how many of those after the one just taken were `ready` too."""
    if wait_share > HUNGRY:
        return min(spec.most, count + max(1, round(count * wait_share)))
    return max(spec.least, count - (ready >= 2))


class RemoteReaders:
    """`share` takes a list with the first rank's reference to a window, and gives it on every rank."""

    def __init__(self, spec: ReadersSpec, seconds: float, first: bool, share: Callable[[list[Any]], list[Any]]) -> None:
        self.spec, self.seconds, self.first, self.share = spec, seconds, first, share
        self.count = self.peak = spec.least
        self._task = ray.remote(num_cpus=1, max_retries=RETRIES)(read_window)

    def read_pools(self, recipe: EpochReadSpec, windows: Sequence[Window]) -> Generator[RowPool, None, None]:
        left, under_way = deque(windows if self.first else ()), deque[Any]()
        shared, taken = ray.put(recipe) if left else None, None

        def top_up() -> None:
            while left and len(under_way) < self.count:
                under_way.append(self._task.remote(shared, left.popleft()))

        try:
            for window in windows:
                top_up()
                asked = time.monotonic()
                (reference,) = self.share([under_way.popleft()] if self.first else [])
                pool, now = (
                    RowPool.from_contents(recipe.layout, _rows_of(reference, window, self.seconds)),
                    time.monotonic(),
                )
                if taken and left:  # the first is always waited for
                    ready = ray.wait(list(under_way), num_returns=len(under_way), timeout=0)[0] if under_way else []
                    self.count = next_count(self.count, (now - asked) / (now - taken), len(ready), self.spec)
                    self.peak = max(self.peak, self.count)
                taken = now
                top_up()
                yield pool
        finally:
            for reference in under_way:
                ray.cancel(reference)

    def figures(self) -> dict[str, float]:
        return {"readers": self.count, "readers_max": self.peak}


def _rows_of(reference: Any, window: Window, seconds: float) -> Any:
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
