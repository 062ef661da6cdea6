"""How the ranks that a launcher has started find each other."""

import os
import sys
from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist


class Rendezvous(Protocol):
    """What a launcher gives each of its ranks."""

    @property
    def rank(self) -> int:
        """The number of this rank, from 0."""

    @property
    def count(self) -> int:
        """The number of ranks: the world size."""

    def store(self) -> dist.Store:
        """Connects to the key-value store that all the ranks share."""


@dataclass(frozen=True)
class FileRendezvous:
    """A `Rendezvous` for the processes of one machine, which need no port to find each other."""

    file: str
    rank: int
    count: int
    """The number of ranks."""

    def store(self) -> dist.Store:
        """Opens the store in the shared file."""
        bind_gloo_to_loopback()
        return dist.FileStore(self.file, self.count)


def bind_gloo_to_loopback() -> None:
    """Keeps gloo from listening on the network, unless the user has chosen an interface."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
