"""Calls to MLflow that training does not wait for, and that outlast a server's absence."""

import threading
import time
from collections import deque
from collections.abc import Callable

from mlflow.exceptions import MlflowException, RestException

from features.runtime.console import warn

PAUSE_SECONDS = 30


def is_absence(error: BaseException) -> bool:
    """Whether a later try may do better, as opposed to a call that the server has refused."""
    if isinstance(error, RestException):
        return bool(error.get_http_status_code() >= 500 or error.get_http_status_code() == 429)
    return not isinstance(error, MlflowException) or error.error_code == "INTERNAL_ERROR"


class Outbox:
    """Calls are made in order, on a thread. One that fails stays first, and is tried again with a later one."""

    def __init__(self) -> None:
        self._calls, self._turn = deque[Callable[[], object]](), threading.Lock()
        self._resume_at, self.away = 0.0, False

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if time.monotonic() >= self._resume_at and not self._turn.locked():
            threading.Thread(target=self._quietly, name="mlflow", daemon=True).start()

    def drain(self) -> None:
        """Makes every call that is left, or raises."""
        with self._turn:
            while self._calls:
                try:
                    self._calls[0]()
                except Exception as error:
                    if is_absence(error):
                        raise
                    warn(f"MLflow refused a part of the run's record: {str(error).splitlines()[0]}")
                self._calls.popleft()
            self.away = False

    def _quietly(self) -> None:
        try:
            self.drain()
        except Exception:
            self.note_absence()

    def note_absence(self) -> None:
        if not self.away:
            warn("MLflow does not answer. Training goes on, and its figures are kept until it does.")
        self._resume_at, self.away = time.monotonic() + PAUSE_SECONDS, True
