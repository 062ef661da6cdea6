"""Errors, times and waits, on any device."""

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


def relative_error(found: Tensor, expected: Tensor) -> float:
    """|found - expected| / |expected|. It is NaN if both are all zeros, as that would show nothing."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


def median_seconds(work: Work, device: torch.device, calls: int) -> float:
    """For one call, on the host's clock: the median of `ROUNDS` rounds of so many, after a round to warm up."""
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
    """How long one call keeps the GPU computing, without copies between it and the host."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    on_gpu = (event for event in trace.events() if event.device_type == DeviceType.CUDA)
    kernels = (event for event in on_gpu if not event.name.startswith(("Memcpy HtoD", "Memcpy DtoH")))
    return sum(event.device_time for event in kernels) / 1e6 / calls


def waits(work: Work) -> Counter[str]:
    """By file, the calls in which the host waits for a CUDA stream."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return Counter(Path(each.filename).name for each in caught if "called a synchronizing" in str(each.message))
