"""A rank of a training job, as a Ray actor. One thread trains, and others answer the supervisor and the first rank."""

import io
import os
import queue
import socket
from collections.abc import Callable, Mapping, Sequence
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

Work = Callable[[Rendezvous, RayContext], Any]


@dataclass(frozen=True)
class Address:
    """A `Rendezvous` at the first rank's socket."""

    host: str
    port: int
    rank: int = 0
    count: int = 1
    listener: int | None = None

    def store(self) -> dist.Store:
        if self.host == "127.0.0.1":
            bind_gloo_to_loopback()
        return dist.TCPStore(
            self.host, self.port, self.count, not self.rank, COLLECTIVE_TIMEOUT, master_listen_fd=self.listener
        )


class _Output(io.TextIOBase):
    """What the console prints, until the supervisor fetches it for the user's terminal."""

    def __init__(self) -> None:
        self.texts = queue.SimpleQueue[str]()

    def write(self, text: str) -> int:
        self.texts.put(text)
        return len(text)


class TrainerActor:
    def __init__(self, threads: int, environment: Mapping[str, str], terminal: Mapping[str, Any]) -> None:
        os.environ.update(environment)
        torch.set_num_threads(threads)
        self._output, self._mail = _Output(), queue.SimpleQueue[list[Any]]()
        self._listener: int | None = None
        self._run_id: str | None = None
        options = {"highlight": False, "markup": False, "emoji": False, "soft_wrap": True}
        console.__init__(file=self._output, **options, **terminal)  # type: ignore[misc]

    def machine(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def listen(self) -> Address:
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        address, self._listener = Address(*listener.getsockname()[:2]), listener.detach()
        return address

    def run(
        self, work: Work, address: Address, neighbours: int, ray_context: RayContext, ranks: Sequence[Any]
    ) -> RankOutcome:
        """Gives its result and its error. Ray shows each actor its own GPU alone."""

        def share(references: list[Any]) -> list[Any]:
            if address.rank:
                return self._mail.get()
            ray.get([rank.deliver.remote(references) for rank in ranks[1:]])
            return references

        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(neighbours))
        ray_context = replace(ray_context, share=share, announce=partial(setattr, self, "_run_id"))
        return RankOutcome.of(partial(work, replace(address, listener=self._listener), ray_context), address.rank)

    def deliver(self, references: list[Any]) -> None:
        self._mail.put(references)

    def news(self) -> tuple[str, str | None]:
        """What it has printed since it was last asked, and its MLflow run."""
        return "".join(self._output.texts.get() for _ in range(self._output.texts.qsize())), self._run_id

    def stop(self) -> bool:
        return request_stop()
