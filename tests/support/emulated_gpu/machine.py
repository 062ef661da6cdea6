"""`emulated_gpu()` makes recmill believe that the machine has one GPU, so that its CUDA code runs on the CPU.

    with emulated_gpu() as gpu:
        project.fit()
    assert not gpu.waits_within_steps()

recmill's own code sees the GPU. torchrec and fbgemm run their CPU code, and HSTU's CPU attention stands in for the
Triton kernels. There is one rank. `tensors` has the rules that are checked.
"""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torchrec.quant import embedding_modules as quantized

from tests.support.emulated_gpu.tensors import (
    CPU,
    CUDA,
    PROJECT_PACKAGES,
    CudaFunctions,
    CudaOperators,
    MixedDevices,
    Wait,
    is_on_device,
    package_of,
    project_caller,
    tag,
    thread_state,
)
from trainer.embeddings.backends import torchrec_tables
from trainer.models.attention import blocked, fused
from trainer.step.train_step import TrainStep

MEMORY_BYTES = 80 * 10**9


class EmulatedGpu:
    """The record of what the host has waited for."""

    def __init__(self):
        self.waits = []
        self.steps = []
        """For each training step, how many waits there had been at its start and at its end."""
        self.started_steps = 0

    def record_wait(self, kind):
        self.waits.append(Wait(kind, *project_caller()))

    def waits_within_steps(self):
        """The waits from the start of the first step to the end of the last, and so those of preparing batches too.

        Train on one day for one epoch, as the maps change between days, and that waits.
        """
        assert len(self.steps) >= 3
        return set(self.waits[self.steps[0][0] : self.steps[-1][1]])


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    gpu: EmulatedGpu

    def __new__(cls, gpu):
        stream = super().__new__(cls, CPU)
        stream.gpu = gpu
        return stream

    def record_event(self):
        recorded_in_step = self.gpu.started_steps

        def synchronize():
            # Waiting for an earlier step leaves the GPU with the current one to work on.
            if recorded_in_step == self.gpu.started_steps:
                self.gpu.record_wait("download")

        return SimpleNamespace(synchronize=synchronize)

    def wait_event(self, event):
        pass


@contextmanager
def _thread_flag(name):
    before = getattr(thread_state, name)
    setattr(thread_state, name, True)
    try:
        yield
    finally:
        setattr(thread_state, name, before)


def _require_on_device(kernel, tensors):
    if not all(is_on_device(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)):
        raise MixedDevices(f"{kernel} was given a host tensor")


def _patch_for_project(patch, owner, name, replacement):
    """Replaces a function for the project's code alone. Libraries go on calling the real one."""
    real = getattr(owner, name)

    def function(*args, **kwargs):
        is_project = package_of(sys._getframe(1)) in PROJECT_PACKAGES
        return (replacement if is_project else real)(*args, **kwargs)

    patch.setattr(owner, name, function)


def _patch_cuda(patch, gpu):
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=MEMORY_BYTES),
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "Stream": Stream(gpu),
        "current_stream": Stream(gpu),
    }
    for name, answer in answers.items():
        _patch_for_project(patch, torch.cuda, name, lambda *_, answer=answer: answer)
    _patch_for_project(patch, torch.cuda, "stream", lambda _: _thread_flag("on_side_stream"))
    _patch_for_project(patch, torch.cuda, "synchronize", lambda *_: gpu.record_wait("download"))
    _patch_for_project(patch, torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    autocast, init_process_group = torch.autocast, dist.init_process_group
    _patch_for_project(patch, torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs))
    _patch_for_project(patch, dist, "init_process_group", lambda _, **kwargs: init_process_group("gloo", **kwargs))
    patch.setattr("fbgemm_gpu.__variant__", "cuda")


def _move_kernels_to_device(module, kernels):
    """Tags the weights of fbgemm's modules, and makes them refuse ids on the host."""
    for kernel in kernels:
        for name, buffer in kernel.named_buffers():
            if name.endswith("_host"):
                tag(buffer)

        def forward(*args, real=kernel.forward, **kwargs):
            _require_on_device("fbgemm", [*args, *kwargs.values()])
            with _thread_flag("in_kernel"):
                return tag(real(*args, **kwargs))

        kernel.forward = forward
    return module


def _patch_kernels(patch):
    real_parallel = torchrec_tables.DistributedModelParallel

    def model_parallel(module, device, plan, **options):
        plan = torchrec_tables._with_local_shards_on(CPU, plan)
        parallel = real_parallel(module, device=CPU, plan=plan, **options)
        lookups = parallel.module["bags"]._lookups
        kernels = [group.emb_module for lookup in lookups for group in lookup._emb_modules]
        return _move_kernels_to_device(parallel, kernels if device == CUDA else [])

    def quantized_on_cpu(module_class):
        def build(configs, device, **options):
            module = module_class(configs, device=CPU, **options)
            return _move_kernels_to_device(module, module.tbes if device == CUDA else [])

        return build

    def attention(q, k, v, mask, scale, max_length, bias):
        schedule = fused._schedule(mask, 16, q.device)
        _require_on_device("the Triton kernel", [q, k, v, schedule, *(vars(bias).values() if bias else ())])
        with _thread_flag("in_kernel"):
            return tag(blocked.attention(q, k, v, mask, scale, max_length, bias))

    patch.setattr(torchrec_tables, "DistributedModelParallel", model_parallel)
    classes = {name: getattr(quantized, name) for name in ("EmbeddingBagCollection", "EmbeddingCollection")}
    builders = {name: quantized_on_cpu(module_class) for name, module_class in classes.items()}
    patch.setattr("trainer.sharded_serving.shard.quantized", SimpleNamespace(**builders))
    patch.setattr(fused, "attention", attention)


@contextmanager
def emulated_gpu():
    """Yields an `EmulatedGpu`. Threads that start within the block see the GPU too."""
    gpu = EmulatedGpu()
    real_step, real_start = TrainStep.step, threading.Thread.start

    def step(*args):
        gpu.started_steps += 1
        waits_before = len(gpu.waits)
        result = real_step(*args)
        gpu.steps.append((waits_before, len(gpu.waits)))
        return result

    def start(thread):
        def run(real_run=thread.run):
            with CudaFunctions(gpu.record_wait):
                real_run()

        thread.run = run
        real_start(thread)

    with pytest.MonkeyPatch.context() as patch:
        _patch_kernels(patch)
        _patch_cuda(patch, gpu)
        patch.setattr(TrainStep, "step", step)
        patch.setattr(threading.Thread, "start", start)
        with CudaFunctions(gpu.record_wait), CudaOperators(gpu.record_wait):
            yield gpu
