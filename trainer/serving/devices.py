"""The devices that a model is served on."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from features.runtime.errors import RecmillError
from features.runtime.sizes import parse_memory_sizes


@dataclass(frozen=True)
class Devices:
    names: Sequence[torch.device]
    memories: Sequence[int]
    """The bytes that the model may take on each."""

    @classmethod
    def parse(cls, memory: str | Sequence[str | float] | None, devices: str | Sequence[str] | None) -> "Devices | None":
        """Either may be left out. None, for neither, means one copy of the model on the CPU."""
        if memory is None and devices is None:
            return None
        memories, gpus = None if memory is None else parse_memory_sizes(memory), torch.cuda.device_count()
        if devices is None:
            devices = [f"cuda:{number}" if gpus else "cpu" for number in range(len(memories or ()))]
        names = [
            _device(str(name).strip(), gpus) for name in (devices.split(",") if isinstance(devices, str) else devices)
        ]
        if memories is None:
            memories = [_free(name) // names.count(name) for name in names]
        if len(memories) != len(names) or not names:
            raise RecmillError(f"--memory has {len(memories)} sizes and --devices has {len(names)}. Give one for each.")
        return cls(names, memories)


def _device(name: str, gpus: int) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", name)):
        raise RecmillError(f'--devices: "{name}" is not a device. Give cpu or cuda:N, such as cuda:0,cuda:1.')
    if (number := int(match[1] or 0)) >= gpus:
        raise RecmillError(f"--devices: there is no cuda:{number}, as torch finds {gpus} GPUs. A shard may be on cpu.")
    return torch.device("cuda", number)


def _free(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # The rest is for batches, and for the next version while it loads.
    return int(torch.cuda.mem_get_info(device)[0] * 0.45)
