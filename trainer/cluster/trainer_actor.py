"""One rank of a training job, as a Ray actor. One thread trains, while others answer the supervisor and rank 0."""

import io
import os
import queue
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import torch
import torch.distributed as dist

from features.runtime.console import console
from trainer.cluster.context import RayContext
from trainer.distributed.failures import RankOutcome
from trainer.distributed.ranks import COLLECTIVE_TIMEOUT
from trainer.distributed.rendezvous import Rendezvous, bind_gloo_to_loopback
from trainer.distributed.sigterm import request_stop

RankWork = Callable[[Rendezvous, RayContext], Any]


@dataclass(frozen=True)
class TcpRendezvous:
    """A `Rendezvous` at a socket of rank 0."""

    host: str
    port: int
    rank: int = 0
    count: int = 1
    """The number of ranks."""
    listener_fd: int | None = None
    """On rank 0, the socket that is already bound to the port."""

    def store(self) -> dist.Store:
        """Serves torch's key-value store on rank 0, and connects to it on the other ranks."""
        if self.host == "127.0.0.1":
            bind_gloo_to_loopback()
        return dist.TCPStore(
            self.host, self.port, self.count, self.rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=self.listener_fd
        )


class _BufferedOutput(io.TextIOBase):
    """Keeps what the console prints, until the supervisor fetches it for the user's terminal."""

    def __init__(self) -> None:
        self.texts = queue.SimpleQueue[str]()

    def write(self, text: str) -> int:
        self.texts.put(text)
        return len(text)


class TrainerActor:
    """A Ray actor that runs one rank. `terminal` has the options that make its console print like the supervisor's."""

    def __init__(self, threads: int, environment: Mapping[str, str], terminal: Mapping[str, Any]) -> None:
        os.environ.update(environment)
        torch.set_num_threads(threads)
        self._output = _BufferedOutput()
        self._listener_fd: int | None = None
        self._run_id: str | None = None
        options = {"highlight": False, "markup": False, "emoji": False, "soft_wrap": True}
        # Other modules have imported this console already, so it is redirected in place.
        console.__init__(file=self._output, **options, **terminal)  # type: ignore[misc]

    def node_id(self) -> str:
        """Returns the id of its Ray node."""
        return str(ray.get_runtime_context().get_node_id())

    def listen(self) -> TcpRendezvous:
        """Binds a free port at which the ranks will meet. It is called on rank 0 alone."""
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = listener.getsockname()[:2]
        self._listener_fd = listener.detach()
        return TcpRendezvous(host, port)

    def run(self, work: RankWork, rendezvous: TcpRendezvous, local_count: int, context: RayContext) -> RankOutcome:
        """Runs the job as one of the trainers. `local_count` is how many actors share this machine's memory."""
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(local_count))  # Ray shows each actor only its own GPU
        context = replace(context, report_run_id=partial(setattr, self, "_run_id"))
        rendezvous = replace(rendezvous, listener_fd=self._listener_fd)
        return RankOutcome.of(partial(work, rendezvous, context), rendezvous.rank)

    def poll(self) -> tuple[str, str | None]:
        """Returns what it has printed since the last poll, and the id of its MLflow run."""
        return "".join(self._output.texts.get() for _ in range(self._output.texts.qsize())), self._run_id

    def stop(self) -> bool:
        """Asks training to stop as on SIGTERM. Returns False if the job cannot stop cleanly at this point."""
        return request_stop()
