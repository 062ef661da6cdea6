"""The parts of the check, and the process that runs them. The caller's own process imports no library."""

import importlib.util
import logging
import multiprocessing
import os
import pkgutil
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.gpu.findings import Finding, guarded


@dataclass(frozen=True)
class Part:
    title: str
    function: str
    """As `module:name`. It takes the device and then `arguments`, and yields findings."""
    needs: tuple[str, ...]
    """Libraries beside torch."""
    arguments: tuple[Any, ...] = ()


KERNELS = ("triton", "numpy", "numba")
TRAINER: tuple[str, ...] = (*KERNELS, "torchrec", "fbgemm_gpu", "petastorm", "pyarrow", "pydantic", "sqlglot")
TRAINER += ("safetensors", "scipy", "cloudpickle", "fsspec", "rich", "yaml")
_HERE = "benchmarks.gpu"
PARTS = {
    "attention": Part("HSTU attention against the CPU", f"{_HERE}.attention:agreement", KERNELS),
    "attention-speed": Part("HSTU attention's speed", f"{_HERE}.attention:speed", KERNELS),
    "tests": Part("The test suite's GPU tests", f"{_HERE}.attention:unit_tests", (*KERNELS, "pytest", "hypothesis")),
    "training": Part(
        "Training against the CPU, tables on the device", f"{_HERE}.training:agreement", TRAINER, (False,)
    ),
    "training-speed": Part("Training speed, tables on the device", f"{_HERE}.training:speed", TRAINER, (False,)),
    "files": Part("Training against the CPU, tables in files", f"{_HERE}.training:agreement", TRAINER, (True,)),
    "files-speed": Part("Training speed, tables in files", f"{_HERE}.training:speed", TRAINER, (True,)),
    "map-lookup": Part("Serving's ZCH lookup against the CPU", f"{_HERE}.serving:map_lookup", TRAINER),
    "serving": Part("Sharded serving", f"{_HERE}.serving:sharded", TRAINER),
}
VERSIONS = ("torch", "triton", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "numba", "numpy", "pyarrow")


def run_part(part: Part, device: str) -> list[Finding]:
    if missing := [name for name in part.needs if not importlib.util.find_spec(name)]:
        return [Finding("skipped", "all", f"needs {', '.join(missing)}")]

    def findings() -> Iterator[Finding]:
        import torch

        place = torch.device("cuda", 0) if device == "cuda" else torch.device(device)
        yield from pkgutil.resolve_name(part.function)(place, *part.arguments)

    return list(guarded("error", findings()))


def machine(device: str) -> dict[str, str]:
    """The hardware and the versions. It raises if torch cannot use the device."""
    import torch

    found = {"CPU": f"{platform.machine()}, {os.cpu_count()} cores", "Python": platform.python_version()}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        found["GPU"] = f"{torch.cuda.device_count()} x {gpu.name}, sm_{gpu.major}{gpu.minor}"
        found["GPU memory"], found["CUDA"] = f"{gpu.total_memory / 2**30:.0f} GiB", str(torch.version.cuda)
    for name in VERSIONS:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class Worker:
    """A process that is kept from call to call. A CUDA error spoils every later call in it, so it can be replaced."""

    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        """Raises ChildProcessError if the function raises, the process dies, or the time runs out."""
        if not self._running:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._running = process, ours
        process, connection = self._running
        connection.send((function, arguments))
        if not connection.poll(max(0, seconds)):
            raise ChildProcessError("it did not finish within the check's time limit")
        try:
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise ChildProcessError(f"its process ended with status {process.exitcode}") from None
        if error:
            raise ChildProcessError(error)
        return result

    def stop(self) -> None:
        if self._running:
            self._running[0].kill()
            self._running[0].join()
        self._running = None


def _serve(connection: Connection) -> None:
    logging.disable(logging.WARNING)  # torchrec warns of its own deprecations at every plan
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))
