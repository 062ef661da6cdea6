"""The processes of one training job, and what they do when one of them fails."""

import gc
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from features.runtime.console import console
from features.runtime.errors import JobStopped, RecmillError, print_error

Result = TypeVar("Result")

BEAT_SECONDS, SILENCE_SECONDS, GRACE_SECONDS = 2, 40, 10
PATIENCE = timedelta(hours=12)
"""For a rank that is alive and busy, as the first is while it exports."""
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_CUT_OFF = re.compile(r"Connection (closed|reset)|Broken pipe|Read error|Write error|NCCL|[Gg]loo")


class RankLost(RecmillError):
    """Another rank has failed."""


def outcome_of(work: Callable[[], Result], rank: int) -> tuple[Result | None, Exception | None]:
    """A rank's result and its error, in a form that can be sent to its launcher."""
    try:
        return work(), None
    except (RecmillError, OSError) as error:
        return None, error if isinstance(error, RankLost | JobStopped) else RecmillError(str(error))
    except Exception:
        return None, RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}")


@dataclass(frozen=True)
class FileRendezvous:
    """For the processes of one machine, which need no port to find each other."""

    file: str
    rank: int
    count: int

    def store(self) -> dist.Store:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        return dist.FileStore(self.file, self.count)


class Rendezvous(Protocol):
    """How a launcher's ranks find each other."""

    @property
    def rank(self) -> int: ...

    @property
    def count(self) -> int: ...

    def store(self) -> dist.Store: ...


class Ranks:
    """Its own messages go by gloo, whatever the device."""

    def __init__(self, device: torch.device, store: dist.Store | None) -> None:
        self.device, self.rank, self.count = device, dist.get_rank(), dist.get_world_size()
        self.local_count = min(int(os.environ.get("LOCAL_WORLD_SIZE", self.count)), self.count)
        self.on_failure: Callable[[str], None] = lambda _: None
        self.expects_beats = True
        """Off while a rank may hold Python's lock for long."""
        self._store, self._ended = store, threading.Event()
        self._groups = [dist.new_group(backend="gloo", timeout=PATIENCE) if self.count > 1 else None for _ in range(2)]

    @property
    def first(self) -> bool:
        return self.rank == 0

    def decide(self, function: Callable[[], Result]) -> Result:
        """The first rank calls it, and every rank gets its result, or its `RecmillError`."""
        if self.count == 1:
            return function()
        box: list[Any] = [None, None]
        try:
            box[0] = cloudpickle.dumps(function()) if self.first else None
        except RecmillError as error:
            box[1] = str(error)
        dist.broadcast_object_list(box, 0, self._groups[0])
        if box[1] is not None:
            raise RecmillError(box[1])
        return cloudpickle.loads(box[0])

    def gather(self, value: Result, in_background: bool = False) -> list[Result]:
        """Every rank's value. One other thread may do so `in_background`."""
        if self.count == 1:
            return [value]
        values = [value] * self.count
        dist.all_gather_object(values, value, self._groups[in_background])
        return values

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(tensor, group=self._groups[0] if tensor.device.type == "cpu" else None)
        return tensor

    def deal(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Sends each rank in turn so many of its rows, and gives those that came. On the CPU."""
        if self.count == 1:
            return tensor
        came = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(came, tensor.contiguous(), received, sent, self._groups[0])
        return came

    def any_of(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set. The hosts tell each other, so none waits for its device."""
        return list(flags) if self.count == 1 else self.add_up(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def _cause(self) -> str | None:
        return self._store.get("cause").decode() if self._store and self._store.check(["cause"]) else None

    def _blame(self, error: BaseException) -> RankLost | None:
        """Tells the other ranks of an error of our own. For one that only follows from theirs, gives that."""
        cause, cut_off = None, isinstance(error, RuntimeError) and self.count > 1 and _CUT_OFF.search(str(error))
        own = str(error) if isinstance(error, RecmillError) else f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):
            if self._store and not cut_off:
                self._store.compare_set("cause", "", f"Rank {self.rank} failed: {own}")
            cause = self._cause()
        lost = RankLost(cause or f"Another rank has died, perhaps for want of memory: {own[:200]}") if cut_off else None
        self.on_failure(str(lost) if lost else cause or own)
        return lost

    def _watch(self, store: dist.Store) -> None:
        """Ends this process if it is left waiting for a rank that has failed, stands still, or has lost its machine."""
        heard = {rank: (-1, time.monotonic()) for rank in range(self.count) if rank != self.rank}
        cause: str | None = None
        while not cause and not self._ended.wait(BEAT_SECONDS):
            try:
                store.add(f"beats/{self.rank}", 1)
                for rank, (beats, since) in heard.items():
                    if (now := store.add(f"beats/{rank}", 0)) != beats or not self.expects_beats:
                        heard[rank] = now, time.monotonic()
                    elif time.monotonic() > since + SILENCE_SECONDS:
                        cause = f"Rank {rank} has not been heard from for {SILENCE_SECONDS} s."
                cause = self._cause() or cause
            except RuntimeError as error:
                cause = f"The ranks' meeting point is gone: {str(error).splitlines()[0]}"
        if cause and not self._ended.wait(GRACE_SECONDS):
            print_error(cause)
            farewell = threading.Thread(target=self.on_failure, args=(cause,), daemon=True)
            farewell.start()
            farewell.join(GRACE_SECONDS / 2)
            os._exit(2)


@contextmanager
def joined(device: torch.device, rendezvous: Rendezvous | None = None) -> Iterator[Ranks]:
    """The ranks that torchrun's variables or a rendezvous name, or else this one process. NCCL on a GPU, else gloo."""
    own, quiet = not dist.is_initialized(), console.quiet
    store: Any = None
    if own:
        if rendezvous:
            store, rank, count = rendezvous.store(), rendezvous.rank, rendezvous.count
        elif int(os.environ.get("WORLD_SIZE", 1)) == 1:  # no other machine will connect
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
            store, rank, count = dist.HashStore(), 0, 1
        else:
            try:
                store, rank, count = next(dist.rendezvous("env://"))
            except ValueError as error:
                raise RecmillError(f"WORLD_SIZE asks for several ranks, but not as torchrun does: {error}") from None
        store = dist.PrefixStore(f"recmill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=PATIENCE)
    ranks = Ranks(device, store if dist.get_world_size() > 1 else None)
    console.quiet = quiet or not ranks.first
    watcher = threading.Thread(target=ranks._watch, args=(ranks._store,), daemon=True)
    if ranks._store:
        watcher.start()
    try:
        yield ranks
    except BaseException as error:
        if not isinstance(error, JobStopped) and (lost := ranks._blame(error)):
            raise lost from None
        raise
    finally:
        if own:
            dist.destroy_process_group()
        ranks._ended.set()
        # A thread that is inside torch when Python ends aborts the process. So gloo's go now, and so does ours.
        if watcher.is_alive():
            watcher.join(GRACE_SECONDS)
        ranks._groups.clear()
        if ranks.count > 1:
            gc.collect()
        console.quiet = quiet
