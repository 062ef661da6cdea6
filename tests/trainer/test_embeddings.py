from datetime import date

import numpy as np
import pyarrow as pa
import pytest
import torch

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from features.zch.counts import aggregate_counts
from features.zch.policy import DayContext, ZchSpec
from features.zch.update import MapState, MapUpdater
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import to_keyed_jagged
from trainer.config.sections.train import TrainSpec
from trainer.distributed.process_group import join_ranks
from trainer.embeddings.blocks import Block
from trainer.embeddings.oov_training import taught
from trainer.embeddings.planning import Machine, plan_tables
from trainer.embeddings.sharded import ShardedTables
from trainer.embeddings.shards import Shard
from trainer.embeddings.table import RowMap, Table
from trainer.step.devices import choose_device

FEATURES = FeatureSet.parse({"features": {name: {"type": "id", "num_buckets": 9} for name in ("type", "b")}})
GB = 10**9


def row_map(keys, size=16, buckets=2):
    spec, keys = ZchSpec(size=size, buckets=buckets, max_load=1), np.array(keys)
    updater = MapUpdater(spec, MapState.empty(spec.layout, range(buckets)))
    updater.advance(aggregate_counts(keys, np.ones_like(keys), keys), DayContext(date(1970, 1, 1), "UTC"))
    return RowMap(spec.layout, updater.row_keys, f"{keys} {size} {buckets}")


def table_on(own, trained=()):
    """The vector and the optimizer state of each trained key hold that key."""
    whole, tensors = (
        Block(0, own.layout.rows, 0, 4),
        {n: torch.empty(own.layout.rows, 4) for n in ("weight", "momentum1")},
    )
    table = Table("t", whole, [Shard(whole, tensors)], 0, own.layout)
    table.tensors = tensors
    table.move_to(own)
    for key, row in zip(trained, own.layout.lookup(own.owners, np.array(trained, np.int64)), strict=True):
        table.tensors["weight"][row] = table.tensors["momentum1"][row] = key
        table.marks["updated"][row] = True
    return table


@pytest.mark.parametrize("shape", [{}, {"size": 64}, {"size": 64, "buckets": 4}], ids=str)
def test_vectors_follow_keys(shape):
    old, new = row_map(range(1, 15)), row_map([*range(8, 15), *range(101, 108)], **shape)
    table = table_on(old, [*range(1, 14), 1000, 1001])  # the last two are unknown, and teach those rows
    if shape:
        saved, table = table, table_on(new)
        pieces = [
            (each, lambda each=each: {n: t[each.within(saved.whole)] for n, t in saved.tensors.items()})
            for each in saved.whole.cut(5)
        ]
        table.load(pieces, old, saved.marks, new)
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
    weights = np.float32([1, 2, 3, 4])
    bags = PackedBatch(["t"], np.array([two, three, two, 7]), np.array([0, 2, 2, 3, 4]), weights, np.empty((4, 0)))
    table.begin_epoch(0, 2)
    first, again = taught(bags, [table]), taught(bags, [table])
    assert (first.ids.tolist(), first.offsets.tolist()) == ([7, two, 15, three, two, 7], [0, 4, 4, 5, 6])
    assert first.weights.tolist() == [1, 1, 2, 2, 3, 4]
    assert again.ids.tolist() == bags.ids.tolist()
    table.begin_epoch(1, 2)
    assert taught(bags, [table]).ids.tolist() == [7, 15, two, 7]


@pytest.mark.parametrize("kind", ["adagrad", "sgd", "rowwise_adagrad"])
def test_fused_optimizers_update_as_their_formulas_do(kind):
    device, settings = choose_device("auto"), TrainSpec(sparse_optimizer={"type": kind, "lr": 0.1})
    batch = PackedBatch(
        ["type", "b"], np.array([1, 2, 2, 0, 8]), np.array([0, 2, 2, 3, 4, 5, 5]), None, np.empty((3, 0))
    )
    with join_ranks(device):
        sharded = ShardedTables(
            FEATURES, 4, settings, plan_tables(FEATURES, 4, settings, Machine(device.type, 1, 1, GB, GB)), device
        )
        weights = {name: shard.tensors["weight"] for name, (shard,) in sharded.shards.items()}
        plain = {name: weight.normal_().clone().requires_grad_() for name, weight in weights.items()}
        sharded.pooled(sharded.send(to_keyed_jagged(batch).to(device))).sin().sum().backward()
    a, b = plain.values()
    torch.stack([a[1] + a[2], b[0], b[8], a[2]]).sin().sum().backward()
    for name, weight in plain.items():
        squares = weight.grad.square()
        scale = {"sgd": 1, "adagrad": squares.sqrt() + 1e-8, "rowwise_adagrad": squares.mean(1, True).sqrt() + 1e-8}
        torch.testing.assert_close(weights[name], weight - 0.1 * weight.grad / scale[kind])


def planned(rows, ranks=2, device="cpu", memory=GB, **settings):
    features = FeatureSet.parse(
        {"features": {f"f{n}": {"type": "id", "num_buckets": own} for n, own in enumerate(rows)}}
    )
    return plan_tables(features, 16, TrainSpec.parse(settings), Machine(device, ranks, ranks, 100 * GB, memory))


def test_silent_faults_of_fbgemm_are_refused():
    with pytest.raises(RecmillError, match="outside its table"):
        FeatureBatch.from_columns(pa.table({"type": [9], "b": [0]}), FEATURES, {})
    rowwise = {"memory": 100 * GB, "sparse_optimizer": {"type": "rowwise_adagrad"}, "sharding": "row_wise"}
    with pytest.raises(RecmillError, match="over 4 GiB"):
        planned([2**25, 2**25], ranks=1, **rowwise)
    assert planned([2**26], **rowwise).bytes == [2**25 * 68] * 2


def test_the_plan_follows_the_constraints_and_the_memory():
    chosen = dict(zip(("f0", "f1", "f2", "f3"), ("table_wise", "row_wise", "column_wise", "replicated"), strict=True))
    plan = planned([101] * 4, tables={name: {"sharding": own} for name, own in chosen.items()})
    assert {name: own.sharding for name, own in plan.tables.items()} == chosen
    assert [sorted(own.bytes) for own in plan.tables.values()] == [
        [0, 101 * 128],
        [50 * 128, 51 * 128],
        [101 * 64] * 2,
        [101 * 128] * 2,
    ]
    assert [own.compute_kernel for own in plan.torchrec.plan["bags"].values()] == ["fused"] * 3 + ["dense"]
    # 1.28 GB, of which one rank has room for 0.8.
    assert planned([10**7]).bytes == [640_000_000] * 2
    with pytest.raises(
        RecmillError, match="take 1.3 GB, and each of 2 ranks has 800.0 MB of its 1.0 GB.*f0, with 10,000,000"
    ):
        planned([10**7], sharding="table_wise")
    assert planned([10**7], ranks=1, table_precision="fp16", sparse_optimizer={"type": "sgd"}).bytes == [320_000_000]


def test_what_needs_a_gpu_is_planned_for_one_and_refused_on_a_cpu():
    cached = {"tables": {"f0": {"kernel": "uvm_cached", "cache_share": 0.1}}, "sparse_optimizer": {"type": "adam"}}
    plan = planned([10**7], ranks=1, device="cuda", **cached)
    assert (plan.torchrec.plan["bags"]["t0"].compute_kernel, plan.bytes) == ("fused_uvm_caching", [192_000_000])
    with pytest.raises(RecmillError, match="uvm_cached needs a GPU"):
        planned([9], tables=cached["tables"])
    for kind in ("adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb", "lars_sgd"):
        assert planned([9], device="cuda", sparse_optimizer={"type": kind}).tables["f0"].sharding != "replicated"
        with pytest.raises(RecmillError, match=f"fbgemm has {kind} only for a GPU"):
            planned([9], sparse_optimizer={"type": kind})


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
