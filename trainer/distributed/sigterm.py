"""SIGTERM, as a request."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_handlers: list[Callable[[], object]] = []


@contextmanager
def on_sigterm(handler: Callable[[], object]) -> Iterator[None]:
    """Python lets only the main thread have a handler. Any thread's is called by `request_stop`."""
    main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda *_: handler()) if main else None
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        if main:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def request_stop() -> bool:
    """Whether anything listens."""
    for handler in (listening := _handlers[-1:]):
        handler()
    return bool(listening)
