"""The device to train on."""

import os

import torch

from features.errors import RecmillError
from trainer.embeddings.planning import Machine
from trainer.loop.ranks import Ranks
from trainer.memory import host_memory


def choose_device(wanted: str) -> torch.device:
    import fbgemm_gpu

    gpu, cuda_kernels = torch.cuda.is_available(), getattr(fbgemm_gpu, "__variant__", "") != "cpu"
    if wanted == "cpu" or (wanted == "auto" and not gpu):
        return torch.device("cpu")
    if not gpu:
        raise RecmillError(
            "train.device is cuda, but torch finds no GPU. Check nvidia-smi, or set train.device to cpu."
        )
    if not cuda_kernels:
        raise RecmillError(
            "There is a GPU, but fbgemm is the CPU build. Set train.device to cpu, or replace the build:\n"
            "  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install fbgemm-gpu==1.8.0"
        )
    return torch.device(
        "cuda", int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    )


def machine_of(ranks: Ranks) -> Machine:
    """With the least memory that any rank has."""
    host = host_memory() // ranks.local_count
    own = torch.cuda.get_device_properties(ranks.device).total_memory if ranks.device.type == "cuda" else host
    least = map(min, zip(*ranks.gather((host, own)), strict=True))
    return Machine(ranks.device.type, ranks.count, ranks.local_count, *least)
