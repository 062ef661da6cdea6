"""Turns SIGTERM into a request to stop, which a job can honour at a safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_handlers: list[Callable[[], object]] = []


@contextmanager
def on_sigterm(handler: Callable[[], object]) -> Iterator[None]:
    """Calls `handler` on SIGTERM or `request_stop` during the block.

    Python gives signals to the main thread alone, so in any other thread only `request_stop` reaches it.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: handler()) if is_main_thread else None
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        if is_main_thread:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous_handler is None else previous_handler)


def request_stop() -> bool:
    """Calls the innermost `on_sigterm` handler, and returns whether there was one."""
    innermost = _handlers[-1:]  # a copy, as another thread may be leaving its block
    if innermost:
        innermost[0]()
    return bool(innermost)
