"""Copies from the host to a device that the host does not wait for. This needs torch alone."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all work queued on the GPU, so this goes through pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
