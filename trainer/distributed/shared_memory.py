"""Lets the ranks of one machine share one copy of large arrays, such as ZCH maps and timelines' events.

One rank writes the arrays to an anonymous file in memory, and all of them map it. Unlike `/dev/shm`, such a file has
no size limit in a container, and it vanishes with the last process that maps it.
"""

import mmap
import os
import pickle
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

import cloudpickle

Value = TypeVar("Value")
ALIGNMENT = 64


class PerMachine(Protocol):
    """The signature of `Ranks.per_machine`."""

    def __call__(self, make: Callable[[], Value]) -> Value: ...


def call_here(make: Callable[[], Value]) -> Value:
    """The `PerMachine` of a process that has no other ranks to share with."""
    return make()


def machine_id() -> str:
    """Returns a text that is equal for processes that can open each other's files through `/proc`."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt", "net")]
    return " ".join([socket.gethostname(), boot_id, *namespaces, str(os.getuid())])


def memory_file() -> BinaryIO:
    """Opens a new, empty file in memory."""
    return open(os.memfd_create("recmill-shared"), "w+b")


@dataclass(frozen=True)
class SharedValue:
    """A pickled value whose arrays are in a memory file. It is small, and valid while the writer has that file open."""

    path: str
    pickled: bytes
    array_spans: list[slice]

    @classmethod
    def write(cls, value: Any, file: BinaryIO) -> "SharedValue":
        """Writes the value's NumPy and Arrow arrays to a `memory_file`."""
        spans = []

        def write_array(buffer: pickle.PickleBuffer) -> None:
            start = file.tell()
            spans.append(slice(start, start + file.write(buffer.raw())))
            file.write(bytes(-file.tell() % ALIGNMENT))

        file.write(bytes(ALIGNMENT))  # an empty file cannot be mapped
        pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=write_array)
        file.flush()
        return cls(f"/proc/{os.getpid()}/fd/{file.fileno()}", pickled, spans)

    def load(self) -> Any:
        """Returns the value. Its arrays are copy-on-write: what a process writes to one, only that process sees."""
        with open(self.path, "rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return pickle.loads(self.pickled, buffers=[memory[span] for span in self.array_spans])
