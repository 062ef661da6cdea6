from datetime import date

import numpy as np
import pyarrow as pa
import pytest
import torch

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.zch.policy import Today, ZchSpec
from features.zch.tally import tally
from features.zch.update import State, advance
from trainer.data.batches import Batch
from trainer.embeddings.sharded import ShardedModel
from trainer.embeddings.table import RowMap, Table
from trainer.examples import Bags, Examples
from trainer.loop.devices import choose_device, process_group
from trainer.models.base import build_model
from trainer.settings import SparseOptimizer

FEATURES = FeatureSet.parse({"features": {name: {"type": "id", "num_buckets": 9} for name in ("type", "b")}})


def row_map(keys, size=16, buckets=2):
    spec, keys = ZchSpec(size=size, buckets=buckets, max_load=1), np.array(keys)
    state = advance(
        spec,
        State.empty(spec.layout, range(buckets)),
        tally(keys, np.ones_like(keys), keys),
        Today(date(1970, 1, 1), "UTC"),
    )
    return RowMap(spec.layout, state.rows["key"].copy(), f"{keys} {size} {buckets}")


def table_on(own, trained=()):
    """The vector and the optimizer state of each trained key hold that key."""
    table = Table("t", {name: torch.empty(own.layout.rows, 4) for name in ("weight", "momentum1")}, 0, own.layout)
    table.move_to(own)
    for key, row in zip(trained, own.layout.lookup(own.owners, np.array(trained, np.int64)), strict=True):
        table.tensors["weight"][row] = table.tensors["momentum1"][row] = key
        table.updated[row] = True
    return table


@pytest.mark.parametrize("shape", [{}, {"size": 64}, {"size": 64, "buckets": 4}], ids=str)
def test_vectors_follow_keys(shape):
    old, new = row_map(range(1, 15)), row_map([*range(8, 15), *range(101, 108)], **shape)
    table = table_on(old, [*range(1, 14), 1000, 1001])  # the last two are unknown, and teach those rows
    if shape:
        state, table = table.state(), table_on(new)
        table.load(state, old, new)
    else:
        table.move_to(new)
    kept, fresh, unknown = (
        new.layout.lookup(new.owners, np.arange(*span)) for span in ((8, 14), (101, 108), (1000, 1002))
    )
    for tensor in table.tensors.values():
        assert tensor[kept, 0].tolist() == list(range(8, 14))
        assert tensor[unknown, 0].tolist() == [1000, 1001]
    assert 0 < table.tensors["weight"][fresh].abs().max() < 0.1
    assert not table.tensors["momentum1"][fresh].any()
    assert sorted(key for key in table.scoring_map() if key >= 0) == list(range(8, 14))


def test_an_ids_first_event_teaches_the_unknown_row_too():
    own = row_map([2, 3])
    table, (two, three) = table_on(own), own.layout.lookup(own.owners, np.array([2, 3]))
    bags, met = Bags(np.array([two, three, two, 7]), np.array([0, 2, 2, 3, 4])), np.zeros(16, bool)
    first, again = table.teach(bags, met), table.teach(bags, met)
    assert (first.ids.tolist(), first.offsets.tolist()) == ([7, two, 15, three, two, 7], [0, 4, 4, 5, 6])
    assert again.ids.tolist() == bags.ids.tolist()
    assert table.teach(bags, np.zeros(16, bool)).ids.tolist() == [7, 15, two, 7]  # in a later epoch


@pytest.mark.parametrize("kind", ["adagrad", "sgd", "rowwise_adagrad"])
def test_fused_optimizers_update_as_their_formulas_do(kind):
    device, model = choose_device("auto"), build_model("dlrm", {"embedding_dim": 4}, FEATURES)
    examples = Examples.of(pa.table({"type": [[1, 2], [], [2]], "b": [0, 8, None]}), FEATURES, {})
    with process_group(device):
        sharded = ShardedModel(model, FEATURES, SparseOptimizer(type=kind, lr=0.1), device)
        plain = {name: tensors["weight"].normal_().clone().requires_grad_() for name, tensors in sharded.tables.items()}
        sharded.module(Batch.of(examples, device))[0].sum().backward()
    a, b = plain.values()
    pooled = torch.stack([torch.stack(row) for row in ((a[1] + a[2], b[0]), (0 * a[0], b[8]), (a[2], 0 * b[0]))])
    model(pooled, pooled.new_empty(3, 0)).sum().backward()
    for name, weight in plain.items():
        squares = weight.grad.square()
        scale = {"sgd": 1, "adagrad": squares.sqrt() + 1e-8, "rowwise_adagrad": squares.mean(1, True).sqrt() + 1e-8}
        torch.testing.assert_close(sharded.tables[name]["weight"], weight - 0.1 * weight.grad / scale[kind])


def test_silent_faults_of_fbgemm_are_refused():
    with pytest.raises(RecmillError, match="outside its table"):
        Examples.of(pa.table({"type": [9], "b": [0]}), FEATURES, {})
    model, optimizer = build_model("dlrm", {}, FEATURES), SparseOptimizer(type="rowwise_adagrad")
    with pytest.raises(RecmillError, match="over 4 GiB"):
        ShardedModel(
            model,
            FeatureSet.parse({"features": {"a": {"type": "id", "num_buckets": 2**26}}}),
            optimizer,
            torch.device("cpu"),
        )


def test_the_device_follows_the_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(RecmillError, match="finds no GPU"):
        choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
    with pytest.raises(RecmillError, match="pip install fbgemm-gpu==1.8.0"):
        choose_device("auto")
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    assert [choose_device(wanted).type for wanted in ("auto", "cpu")] == ["cuda", "cpu"]
