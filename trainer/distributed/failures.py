"""When one rank fails, the others must exit rather than wait for it, and the user must see the original error."""

import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from features.runtime.errors import JobStopped, RecmillError, print_error
from trainer.distributed.ranks import Ranks

HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 40
"""A rank that sends no heartbeat for this long counts as failed."""
GRACE_SECONDS = 10
"""How long the other ranks get to exit by themselves after one has failed."""
_CONNECTION_ERROR = re.compile(r"Connection (closed|reset)|Broken pipe|Read error|Write error|NCCL|[Gg]loo")


class RankLost(RecmillError):
    """This rank cannot go on because another has failed."""


@dataclass(frozen=True)
class RankOutcome:
    """How a rank ended, in a form that can be pickled for its launcher."""

    result: Any = None
    error: Exception | None = None
    died: bool = False
    """Whether its process ended without reporting either."""

    @classmethod
    def of(cls, work: Callable[[], Any], rank: int) -> "RankOutcome":
        """Runs a rank's work. An error that the user cannot mend keeps its traceback, as text."""
        try:
            return cls(result=work())
        except (RankLost, JobStopped) as error:
            return cls(error=error)
        except (RecmillError, OSError) as error:
            return cls(error=RecmillError(str(error)))
        except Exception:
            return cls(error=RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}"))

    @property
    def may_block_others(self) -> bool:
        """Whether other ranks may be left waiting for this one. On SIGTERM, all stop together."""
        return self.died or (self.error is not None and not isinstance(self.error, JobStopped))


class FailureMonitor:
    """Shares heartbeats, and the cause of the first failure, through the ranks' store. Without one it only reports.

    Rank 0 listens for every other rank, and those for rank 0 alone, so the store's load grows only with their number.
    """

    def __init__(self, ranks: Ranks, store: dist.Store | None) -> None:
        self._ranks = ranks
        self._store = store
        self._stopped = threading.Event()
        self._cause: str | None = None
        self._store_answered = threading.Event()
        # A call to a store whose machine is lost blocks for many minutes, so another thread keeps the time.
        targets: list[Callable[[], None]] = [partial(self._exchange_heartbeats, store), self._watch] if store else []
        self._threads = [threading.Thread(target=target, daemon=True) for target in targets]
        for thread in self._threads:
            thread.start()

    def report(self, error: BaseException) -> RankLost | None:
        """Tells the other ranks of this rank's error. If it only follows from theirs, returns what to raise instead."""
        text = str(error) if isinstance(error, RecmillError) else f"{type(error).__name__}: {error}"
        is_cut_off = isinstance(error, RuntimeError) and self._ranks.count > 1 and _CONNECTION_ERROR.search(str(error))
        cause = None
        with suppress(RuntimeError):
            if self._store and not is_cut_off:
                self._store.compare_set("cause", "", f"Rank {self._ranks.rank} failed: {text}")
            cause = self._first_cause()
        if not is_cut_off:
            self._ranks.on_failure(cause or text)
            return None
        lost = RankLost(cause or f"Another rank has died, perhaps for want of memory: {text[:200]}")
        self._ranks.on_failure(str(lost))
        return lost

    def stop(self) -> None:
        """Ends the heartbeats, and waits for their threads."""
        self._stopped.set()
        for thread in self._threads:
            thread.join(GRACE_SECONDS)

    def _first_cause(self) -> str | None:
        return self._store.get("cause").decode() if self._store and self._store.check(["cause"]) else None

    def _watch(self) -> None:
        """Ends this process if it is left waiting for a rank that has failed, hangs, or has lost its machine."""
        cause = self._wait_for_failure()
        if cause and not self._stopped.wait(GRACE_SECONDS):
            print_error(cause)
            callback = threading.Thread(target=self._ranks.on_failure, args=(cause,), daemon=True)
            callback.start()
            callback.join(GRACE_SECONDS / 2)
            os._exit(2)

    def _wait_for_failure(self) -> str | None:
        """Returns the cause of a failure, or None once it is stopped."""
        unanswered_seconds = 0  # counted, as the clock also runs on while some call holds the GIL
        while not self._cause and not self._stopped.wait(1):
            unanswered_seconds = 0 if self._store_answered.is_set() else unanswered_seconds + 1
            self._store_answered.clear()
            if unanswered_seconds >= SILENCE_SECONDS:
                return f"The machine with the ranks' rendezvous store has not been heard from for {SILENCE_SECONDS} s."
        return self._cause

    def _exchange_heartbeats(self, store: dist.Store) -> None:
        """Sends and checks heartbeats until it is stopped, or has set the cause of a failure."""
        ranks = self._ranks
        last_heard = {rank: (-1, time.monotonic()) for rank in (range(1, ranks.count) if ranks.is_rank0 else [0])}
        while not self._cause and not self._stopped.wait(HEARTBEAT_SECONDS):
            try:
                store.add(f"beats/{ranks.rank}", 1)
                for rank, (last_count, last_time) in last_heard.items():
                    count = store.add(f"beats/{rank}", 0)
                    if count != last_count or not ranks.expects_heartbeats:
                        last_heard[rank] = count, time.monotonic()
                    elif time.monotonic() > last_time + SILENCE_SECONDS:
                        store.compare_set("cause", "", f"Rank {rank} has not been heard from for {SILENCE_SECONDS} s.")
                self._cause = self._first_cause()
                self._store_answered.set()
            except RuntimeError as error:
                self._cause = f"The ranks' rendezvous store is gone: {str(error).splitlines()[0]}"
