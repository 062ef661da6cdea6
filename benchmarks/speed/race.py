"""Runs contenders in turn on the same cores, each in a process of its own, and notes their time and memory.

Nothing here imports numpy or pyarrow, since a contender may need other versions of them.
"""

import logging
import multiprocessing
import os
import pkgutil
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, float]
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    function: str
    """As `module:name` in this package. It gets an empty folder and the arguments, and may give figures of its own."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    warm_up: Mapping[str, Any] | None = None
    """Arguments that replace those, for one run that is not measured."""
    packages: Path | None = None
    """A folder that comes first on its path."""


def race(contenders: Sequence[Contender], rounds: int, scratch: Path) -> dict[str, Figures]:
    """The median of each figure, beside the `fastest` and the `slowest` time."""
    runs: dict[str, list[Figures]] = {each.name: [] for each in contenders}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn, _begin, (each.packages,))) for each in contenders]
        for each, pool in zip(contenders, pools, strict=True):
            if each.warm_up is not None:
                _measure(pool, each.function, {**each.arguments, **each.warm_up}, scratch)
        for _ in range(rounds):
            for each, pool in zip(contenders, pools, strict=True):
                runs[each.name].append(figures := _measure(pool, each.function, each.arguments, scratch))
                print(f"  {each.name}: {figures['seconds']:.2f} s, {figures['memory'] / 1e9:.2f} GB", file=sys.stderr)
    return {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        | {"fastest": min(run["seconds"] for run in own), "slowest": max(run["seconds"] for run in own)}
        for name, own in runs.items()
    }


def _begin(packages: Path | None) -> None:
    logging.disable(logging.WARNING)
    if packages:
        sys.path.insert(0, str(packages))


def _measure(pool: ProcessPoolExecutor, function: str, arguments: Mapping[str, Any], scratch: Path) -> Figures:
    """Memory is the peak of the resident sizes of a process and all its descendants, added up."""
    process, peak, folder = psutil.Process(pool.submit(os.getpid).result()), 0, Path(tempfile.mkdtemp(dir=scratch))
    os.sync()  # or one contender would pay for the writes of the one before
    result = pool.submit(_call, function, folder, arguments)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        if wait([result], SAMPLE_SECONDS).done:
            shutil.rmtree(folder)
            return result.result() | {"memory": peak}


def _call(function: str, folder: Path, arguments: Mapping[str, Any]) -> Figures:
    """A contender that gives `seconds` has left its own set-up out of them."""
    call, began = pkgutil.resolve_name(f"{__package__}.{function}"), time.perf_counter()
    try:
        figures = call(folder, **arguments) or {}
    except Exception as error:  # Spark's cannot be unpickled
        raise RuntimeError(f"{function} failed: {error}") from error
    return {"seconds": time.perf_counter() - began} | figures
