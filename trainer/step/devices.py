"""Chooses the device to train on, and measures the memory that the tables may use."""

import os
from pathlib import Path

import torch

from features.runtime.console import plural
from features.runtime.errors import RecmillError
from trainer.distributed.host_memory import host_memory
from trainer.distributed.ranks import Ranks
from trainer.embeddings.placement.plan import Machine
from trainer.kernels.fbgemm_build import require_fbgemm_for

DEVICE_FILES = Path("/dev")
"""NVIDIA's driver has a file here for each GPU. A container has only those of the GPUs that it was given."""


def choose_device(setting: str) -> torch.device:
    """Resolves `train.device`. `auto` is the CPU only if there is no GPU: one that cannot be used is an error."""
    if setting == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if _has_a_gpu():
            raise RecmillError(
                f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: {_cuda_failure()}\n"
                "Install recmill's `cuda` extra, which needs driver 580 or later, or set train.device to cpu."
            )
        if setting == "auto":
            return torch.device("cpu")
        raise RecmillError(
            "train.device is cuda, but torch finds no GPU. Check nvidia-smi, or set train.device to cpu."
        )
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise RecmillError(
            f"LOCAL_RANK is {index}, but torch finds {plural(torch.cuda.device_count(), 'GPU')} on this machine. "
            "Start at most one rank for each GPU."
        )
    device = torch.device("cuda", index)
    require_fbgemm_for(device, "Set train.device to cpu")
    return device


def _has_a_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _cuda_failure() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # torch's CPU build raises AssertionError
        return str(error)
    return "it finds no device."


def machine_of(ranks: Ranks) -> Machine:
    """Describes the ranks for the sharding planner, with the least host and device memory that any of them has."""
    host = host_memory() // ranks.local_count
    device = torch.cuda.get_device_properties(ranks.device).total_memory if ranks.device.type == "cuda" else host
    host_memories, device_memories = zip(*ranks.all_gather((host, device)), strict=True)
    return Machine(ranks.device.type, ranks.count, ranks.local_count, min(host_memories), min(device_memories))
