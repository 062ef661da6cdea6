"""Runs an iterator on a thread, a fixed number of items ahead of its consumer."""

import queue
import threading
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

from features.runtime.errors import JobStopped

Item = TypeVar("Item")
ITEMS_AHEAD = 4
FAILURE_WAIT_SECONDS = 5
_END: Any = object()


class Loader(Iterator[Item]):
    """Gives the items of a generator, which it advances on a thread and closes. Use it as a context manager.

    The generator may call collectives. It is asked for exactly `ITEMS_AHEAD` more items than have been taken, so ranks
    that stop after the same item make the same calls, and none is left waiting.
    """

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._requests = queue.SimpleQueue[bool]()
        self._results = queue.SimpleQueue[tuple[Item, BaseException | None]]()
        # As a daemon, it does not keep a failed rank alive by waiting for the others.
        self._thread = threading.Thread(target=self._run, args=(items,), name="loader", daemon=True)
        self._has_ended = False

    def __enter__(self) -> Self:
        for _ in range(ITEMS_AHEAD):
            self._requests.put(True)
        self._thread.start()
        return self

    def __next__(self) -> Item:
        if self._has_ended:
            raise StopIteration
        item, error = self._results.get()
        if error or item is _END:
            self._has_ended = True
            raise error or StopIteration
        self._requests.put(True)
        return item

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._requests.put(False)
        # After a failure, the thread may be waiting for a rank that will never answer.
        self._thread.join(None if error is None or isinstance(error, JobStopped) else FAILURE_WAIT_SECONDS)

    def _run(self, items: Generator[Item, None, None]) -> None:
        try:
            while self._requests.get():
                self._results.put((next(items, _END), None))
            items.close()
        except BaseException as error:
            self._results.put((_END, error))
