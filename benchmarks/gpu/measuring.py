"""Measures relative errors, times, and how often the host waits for the GPU."""

import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]
ROUNDS = 5


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns |actual - expected| / |expected|. It is NaN if both are all zeros, as that would show nothing."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())


def median_seconds(work: Work, device: torch.device, calls: int) -> float:
    """Returns one call's time on the host's clock: the median of `ROUNDS` rounds of `calls`, after one to warm up."""
    rounds = []
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        rounds.append((time.perf_counter() - began) / calls)
    return statistics.median(rounds[1:])


def kernel_seconds(work: Work, calls: int) -> float:
    """Returns how long one call keeps the GPU computing, without copies between it and the host."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    on_gpu = (event for event in trace.events() if event.device_type == DeviceType.CUDA)
    kernels = (event for event in on_gpu if not event.name.startswith(("Memcpy HtoD", "Memcpy DtoH")))
    return sum(event.device_time for event in kernels) / 1e6 / calls


def count_synchronizations(work: Work) -> Counter[str]:
    """Calls `work` once, and counts by source file the operations in which the host waits for a CUDA stream."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    return Counter(Path(warning.filename).name for warning in waits)
