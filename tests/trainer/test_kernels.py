"""Each kernel against its plain form, values and gradients."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from features.columns.ragged import lengths_to_offsets
from features.config.feature_set import FeatureSet
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.tensor_batch import to_keyed_jagged
from trainer.config.sections.train import TrainSpec
from trainer.distributed.ranks import joined
from trainer.embeddings.planning import Machine, plan_tables
from trainer.embeddings.sharded import ShardedTables
from trainer.kernels import dispatch, dot_interaction, factorization_machine
from trainer.kernels.linear import OneDnnLinear
from trainer.loop.train_step import TrainStep

ROWS, CPU = dispatch.MIN_KERNEL_ROWS + 7, torch.device("cpu")


def assert_agree(fast, plain, *shapes, given=()):
    """The plain form has 64 bits."""
    torch.manual_seed(0)
    inputs, found = [torch.randn(ROWS, *shape) for shape in shapes], []
    for function, kind in ((fast, torch.float32), (plain, torch.float64)):
        own = [each.to(kind, copy=True).requires_grad_() for each in inputs]
        outputs = function(*own, *given)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert isinstance(outputs[0].grad_fn, torch.autograd.function.BackwardCFunction) == (function is fast)
        loss = sum((each.flatten() * torch.arange(each.numel()).sin()).sum() for each in outputs)
        found.append([*outputs, *torch.autograd.grad(loss, own)])
    torch.testing.assert_close(*found, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("first", "fields", "dim"), [(1, 26, 16), (0, 1, 8), (1, 1, 8), (0, 8, 24), (1, 16, 64)])
def test_dots(first, fields, dim):
    rows, columns = torch.triu_indices(first + fields, first + fields, 1)
    pairs = rows * (first + fields) + columns
    assert_agree(
        dot_interaction.dot_interaction,
        dot_interaction.plain_dot_interaction,
        (first, dim),
        (fields, dim),
        given=[pairs],
    )


@pytest.mark.parametrize(("fields", "numbers", "dim"), [(26, 13, 16), (1, 0, 4), (3, 1, 44)])
def test_factorization(fields, numbers, dim):
    assert_agree(
        factorization_machine.deepfm_inputs,
        factorization_machine.plain_deepfm_inputs,
        (fields, dim + 4),
        (numbers,),
        given=[dim],
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_linear():
    def fast(rows, both):
        weights = {"weight": both[:40, :-1].contiguous(), "bias": both[:40, -1].contiguous()}
        return torch.func.functional_call(OneDnnLinear(301, 40), weights, rows)

    assert_agree(fast, lambda rows, both: functional.linear(rows, both[:40, :-1], both[:40, -1]), (301,), (302,))


def test_scoring_and_other_precisions_take_the_plain_forms():
    batch = torch.zeros(ROWS, 1)
    assert dispatch.can_use_kernel(batch)
    assert not any(map(dispatch.can_use_kernel, (batch[:100], batch.double(), batch.to("meta"))))
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert not dispatch.can_use_kernel(batch)


def trained_bags(weighted, threads):
    """Tables after three steps of the kernels, and after those of torch's own bags and Adagrad."""
    shared = {"type": "id", "num_buckets": 3000, "embedding_name": "a"}
    definitions = {"a": shared, "again": shared, "b": {"type": "id", "num_buckets": 5, "weighted": weighted}}
    features, settings = FeatureSet.parse({"features": definitions}), TrainSpec(sparse_optimizer={"lr": 0.1})
    rng, before = np.random.default_rng(0), torch.get_num_threads()
    torch.manual_seed(0), torch.set_num_threads(threads)
    with joined(CPU):
        plan = plan_tables(features, 12, settings, Machine("cpu", 1, 1, 10**9, 10**9))
        sharded = ShardedTables(features, 12, settings, plan, CPU)
        ours = {name: shard.tensors for name, (shard,) in sharded.shards.items()}
        plain = {name: own["weight"].normal_().double().requires_grad_() for name, own in ours.items()}
        optimizer = torch.optim.Adagrad(plain.values(), 0.1, eps=1e-8)
        for step in range(3):
            lengths = rng.integers(4, size=(3, ROWS)) * [[1], [1], [step != 1]]
            ids = [rng.zipf(1.1, own.sum()) % height for own, height in zip(lengths, (3000, 3000, 5), strict=True)]
            weights = rng.random(lengths.sum(), np.float32) if weighted else None
            batch = PackedBatch(
                sharded.fields, np.hstack(ids), lengths_to_offsets(lengths.ravel()), weights, np.empty((ROWS, 0))
            )
            pooled, expected = sharded.pooled(sharded.send(to_keyed_jagged(batch))), []
            assert "_Pooled" in pooled.grad_fn.name()
            for name, bags in batch.unpack().bags.items():
                each = torch.tensor(bags.weights).double() if weighted else None
                given = torch.tensor(bags.ids), plain[features.table_of(name)], torch.tensor(bags.offsets[:-1])
                expected.append(functional.embedding_bag(*given, mode="sum", per_sample_weights=each))
            torch.testing.assert_close(pooled, torch.stack(expected, 1).float(), atol=1e-4, rtol=1e-4)
            optimizer.zero_grad()
            factors = torch.rand_like(pooled) + 0.1
            pooled.backward(factors), torch.stack(expected, 1).backward(factors.double())
            optimizer.step()
    kept = torch.get_num_threads()
    torch.set_num_threads(before)
    assert kept == threads
    return ours, {name: {"weight": own, "momentum1": optimizer.state[own]["sum"]} for name, own in plain.items()}


@pytest.mark.parametrize("weighted", [False, True])
def test_bags_and_their_update_on_any_threads(weighted):
    ours, plain = trained_bags(weighted, 1)
    torch.testing.assert_close(ours, plain, check_dtype=False, atol=1e-4, rtol=1e-4)
    assert_same_tensors(trained_bags(weighted, 3)[0], ours)


@pytest.mark.parametrize("model", ["dlrm", "deepfm"])
def test_a_job_trains_the_same_model_without_the_kernels(shop, monkeypatch, model):
    settings = f"model.type={model}", "train.batch_size=1100", "train.dense_optimizer.type=sgd"
    shop.train(*settings)
    fast = read_checkpoint(shop)
    for module in ("trainer.kernels.dispatch", "trainer.embeddings.sharded"):
        monkeypatch.setattr(f"{module}.MIN_KERNEL_ROWS", 10**9)
    shop.train(*settings, restart=True)
    assert_same_tensors(fast, read_checkpoint(shop), 1e-3)
    assert any(not torch.equal(fast[name], own) for name, own in read_checkpoint(shop).items())


class Readings(TorchFunctionMode):
    """Notes the calls that on a GPU would make the host wait."""

    WAITING = ("item", "tolist", "numpy", "cpu", "nonzero", "tensor", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = inspect.currentframe().f_back.f_globals["__name__"]
        if getattr(function, "__name__", "") in self.WAITING and caller.startswith("trainer"):
            self.made.append((caller, function.__name__))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("precision", "waits"), [("fp32", False), ("bf16", False), ("fp16", True)])
def test_a_step_reads_no_value_back_unless_it_scales_the_loss(shop, monkeypatch, precision, waits):
    readings = Readings()

    def step(learner, batch, real=TrainStep.step):
        with readings:
            return real(learner, batch)

    monkeypatch.setattr(TrainStep, "step", step)
    shop.train(f"train.precision={precision}", "train.clip_norm=0.1", "train.pipelined=true", "train.accumulate=2")
    assert bool(readings.made) == waits, readings.made
