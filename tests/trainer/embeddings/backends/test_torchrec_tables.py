"""torchrec's tables with fbgemm's fused optimizers, against plain torch."""

import numpy as np
import pytest
import torch

from features.config.feature_set import FeatureSet
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import to_keyed_jagged
from trainer.config.sections.train import TrainSpec
from trainer.distributed.process_group import join_ranks
from trainer.embeddings.backends.torchrec_tables import TorchrecTables
from trainer.embeddings.placement.plan import Machine
from trainer.embeddings.placement.torchrec_planner import plan_tables
from trainer.step.devices import choose_device

FEATURES = FeatureSet.parse({"features": {name: {"type": "id", "num_buckets": 9} for name in ("type", "b")}})


GB = 10**9


@pytest.mark.parametrize("kind", ["adagrad", "sgd", "rowwise_adagrad"])
def test_fused_optimizers_update_as_their_formulas_do(kind):
    device, settings = choose_device("auto"), TrainSpec(sparse_optimizer={"type": kind, "lr": 0.1})
    batch = PackedBatch(
        ["type", "b"], np.array([1, 2, 2, 0, 8]), np.array([0, 2, 2, 3, 4, 5, 5]), None, np.empty((3, 0))
    )
    with join_ranks(device):
        tables = TorchrecTables(
            FEATURES, 4, settings, plan_tables(FEATURES, 4, settings, Machine(device.type, 1, 1, GB, GB)), device
        )
        weights = {name: shard.tensors["weight"] for name, (shard,) in tables.shards.items()}
        reference = {name: weight.normal_().clone().requires_grad_() for name, weight in weights.items()}
        tables.pooled(tables.send(to_keyed_jagged(batch).to(device))).sin().sum().backward()
    a, b = reference.values()
    torch.stack([a[1] + a[2], b[0], b[8], a[2]]).sin().sum().backward()
    for name, weight in reference.items():
        squares = weight.grad.square()
        scale = {"sgd": 1, "adagrad": squares.sqrt() + 1e-8, "rowwise_adagrad": squares.mean(1, True).sqrt() + 1e-8}
        torch.testing.assert_close(weights[name], weight - 0.1 * weight.grad / scale[kind])
