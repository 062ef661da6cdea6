"""Lists the parts of the check, and runs them in a worker process. The caller's own process imports no library."""

import importlib.util
import logging
import multiprocessing
import os
import pkgutil
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.gpu.results import CheckResult, catching_errors


@dataclass(frozen=True)
class CheckPart:
    """One section of the report, and the function that produces it."""

    title: str
    function: str
    """As `module:name` in this package. It takes the device and `keywords`, and yields `CheckResult`s."""
    libraries: tuple[str, ...]
    """What it needs beside torch. If one is missing, the part is skipped."""
    keywords: dict[str, Any] = field(default_factory=dict)


KERNEL_LIBRARIES = ("triton", "numpy", "numba")
TEST_LIBRARIES = (*KERNEL_LIBRARIES, "pytest", "hypothesis")
TRAINER_LIBRARIES = (
    *KERNEL_LIBRARIES,
    *("torchrec", "fbgemm_gpu", "petastorm", "pyarrow", "pydantic", "sqlglot"),
    *("safetensors", "scipy", "cloudpickle", "fsspec", "rich", "yaml"),
)
ON_DEVICE, IN_FILES = {"tables_in_files": False}, {"tables_in_files": True}
PARTS = {
    "attention": CheckPart("HSTU attention against the CPU", "attention:agreement", KERNEL_LIBRARIES),
    "attention-speed": CheckPart("HSTU attention's speed", "attention:speed", KERNEL_LIBRARIES),
    "tests": CheckPart("The test suite's GPU tests", "attention:unit_tests", TEST_LIBRARIES),
    "training": CheckPart(
        "Training against the CPU, tables on the device", "training:agreement", TRAINER_LIBRARIES, ON_DEVICE
    ),
    "training-speed": CheckPart("Training speed, tables on the device", "training:speed", TRAINER_LIBRARIES, ON_DEVICE),
    "files": CheckPart("Training against the CPU, tables in files", "training:agreement", TRAINER_LIBRARIES, IN_FILES),
    "files-speed": CheckPart("Training speed, tables in files", "training:speed", TRAINER_LIBRARIES, IN_FILES),
    "map-lookup": CheckPart("Serving's ZCH lookup against the CPU", "serving:map_lookup", TRAINER_LIBRARIES),
    "serving": CheckPart("Sharded serving", "serving:sharded", TRAINER_LIBRARIES),
}
REPORTED_PACKAGES = ("torch", "triton", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "numba", "numpy", "pyarrow")


def run_part(part: CheckPart, device: str) -> list[CheckResult]:
    """Returns a part's results on `cuda` or `cpu`. An exception, also from an import, becomes a failed result."""
    if missing := [name for name in part.libraries if not importlib.util.find_spec(name)]:
        return [CheckResult("skipped", "all", f"needs {', '.join(missing)}")]

    def results() -> Iterator[CheckResult]:
        import torch

        function = pkgutil.resolve_name(f"{__package__}.{part.function}")
        yield from function(torch.device("cuda", 0) if device == "cuda" else torch.device(device), **part.keywords)

    return list(catching_errors("error", results()))


def describe_machine(device: str) -> dict[str, str]:
    """Returns the hardware and the packages' versions, by name. Raises if torch cannot use the device."""
    import torch

    facts = {"CPU": f"{platform.machine()}, {os.cpu_count()} cores", "Python": platform.python_version()}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        facts["GPU"] = f"{torch.cuda.device_count()} x {gpu.name}, sm_{gpu.major}{gpu.minor}"
        facts["GPU memory"], facts["CUDA"] = f"{gpu.total_memory / 2**30:.0f} GiB", str(torch.version.cuda)
    for name in REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    return facts


class WorkerProcess:
    """A child process that is started at the first call and kept for later ones, until `stop`."""

    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        """Calls the function in the child process, and returns its result.

        Raises ChildProcessError if the function raises, the process dies, or `seconds` pass.
        """
        if not self._running:
            context = multiprocessing.get_context("spawn")
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_answer_calls, args=(child_end,))
            process.start()
            child_end.close()
            self._running = process, parent_end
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
        """Kills the process, if there is one. The next call starts another."""
        if self._running:
            self._running[0].kill()
            self._running[0].join()
        self._running = None


def _answer_calls(connection: Connection) -> None:
    logging.disable(logging.WARNING)  # torchrec warns of its own deprecations at every plan
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))
