"""When the kernels are used, and that training does not depend on it."""

import pytest
import torch

from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from trainer.kernels.dispatch import MIN_KERNEL_ROWS, can_use_kernel


def test_small_batches_scoring_and_other_precisions_use_no_kernel():
    batch = torch.zeros(MIN_KERNEL_ROWS + 7, 1)
    assert can_use_kernel(batch)
    assert not any(map(can_use_kernel, (batch[:100], batch.double(), batch.to("meta"))))
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert not can_use_kernel(batch)


@pytest.mark.parametrize("model_type", ["dlrm", "deepfm"])
def test_training_without_the_kernels_differs_only_by_rounding(shop, monkeypatch, model_type):
    settings = f"model.type={model_type}", "train.batch_size=1100", "train.dense_optimizer.type=sgd"
    shop.fit(*settings)
    with_kernels = read_checkpoint(shop)
    for module in ("trainer.kernels.dispatch", "trainer.embeddings.backends.torchrec_tables"):
        monkeypatch.setattr(f"{module}.MIN_KERNEL_ROWS", 10**9)
    shop.fit(*settings, restart=True)
    without_kernels = read_checkpoint(shop)
    assert_same_tensors(with_kernels, without_kernels, 1e-3)
    assert any(not torch.equal(with_kernels[name], tensor) for name, tensor in without_kernels.items())
