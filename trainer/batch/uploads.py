"""Copies tensors from the host to a device without making the host wait. This imports only torch."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, as a copy from pageable memory would wait for all work queued on the GPU."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
