"""The timeline models on torch's meta device, which stands in for a GPU. Reading a value back from it raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.simulated import simulated_pipeline
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.models.sequential import hstu_layers
from trainer.planning.plan import new_model

DEVICE = torch.device("meta")


class BlockingCopies(TorchDispatchMode):
    """Notes each operation that takes a host tensor to the device, other than a copy that does not block."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        tensors = [tensor for tensor in tree_leaves((args, kwargs, result)) if isinstance(tensor, torch.Tensor)]
        mixed = any(tensor.is_meta for tensor in tensors) and any(tensor.is_cpu and tensor.dim() for tensor in tensors)
        if mixed and not kwargs.get("non_blocking"):
            self.operations.append(str(operation))
        return result


@pytest.mark.parametrize(
    "settings",
    [{"type": "hstu"}, {"type": "sasrec"}, {"type": "dlrm_hstu", "truncation": {"after": 1, "events": 3}}],
    ids=lambda settings: settings["type"],
)
def test_a_forward_and_backward_pass_makes_no_blocking_copy(settings, monkeypatch):
    monkeypatch.setattr(hstu_layers, "attention", lambda q, k, v, *_: q * k * v)
    model = new_model(simulated_pipeline(settings, {}, 64, events=50)).to(DEVICE)
    with DEVICE:
        embeddings = torch.empty(3, 3, model.table_dim)
        numbers = torch.empty(3, 2)
        vectors = torch.empty(45, 2, model.table_dim)
        times = torch.empty(45, dtype=torch.int64)
        on_device = vectors, torch.empty(45, 0), times, times[:3]
    history = TimelineTensors(*on_device, torch.tensor([40, 5]), torch.tensor([0, 0, 1]), torch.tensor([1, 0, 0]))
    with BlockingCopies() as copies:
        model(embeddings, numbers, history).sum().backward()
    assert not copies.operations
