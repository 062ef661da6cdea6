"""`train.compile` and `train.tf32` change how a step computes, and nothing else."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics as inductor_metrics

from features.runtime.errors import RecmillError
from tests.support.emulated_gpu.machine import emulated_gpu
from tests.support.project import DAY2, DAY3
from tests.support.simulated.listens import VARIANTS
from trainer.models.ranking.deepfm import DeepFM
from trainer.planning.plan import new_model
from trainer.step.compiling import require_compiler


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.mark.slow
def test_a_compiled_run_gives_the_same_model_and_a_plain_run_continues_it(shop, shared_shop, tmp_path_factory):
    """Inductor really compiles here. Dropout shows that it draws the same random numbers."""
    plain_shop = shared_shop.copy_to(tmp_path_factory.mktemp("plain"))
    settings = ["model.hidden=[8]", "model.dropout=0.2", "train.batch_size=501", "train.score_days=false"]
    inductor_metrics.reset()
    for end, compiles in ((DAY2, True), (DAY3, False)):
        _, scores = shop.fit_and_score(*settings, f"train.compile={compiles}", end=end)
        _, expected = plain_shop.fit_and_score(*settings, end=end)
        np.testing.assert_allclose(scores["score"], expected["score"], atol=1e-5)
    assert inductor_metrics.generated_kernel_count > 0


TRACED_CASES = {
    "pareto": (
        "tasks_project",
        ["model={type: mmoe, tasks: [click, buy], task_weights: pareto, selection: true}", "train.batch_size=4096"],
    ),
    "dssm": ("tastes", ["train.batch_size=64"]),
    "hstu": ("listens", [*VARIANTS["hstu"], "train.batch_size=4"]),
    "sasrec": ("listens", [*VARIANTS["sasrec"], "train.batch_size=4"]),
    "dlrm_hstu": ("listens", [*VARIANTS["dlrm_hstu"], "model.recompute=true", "train.batch_size=128"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACED_CASES)
def test_every_family_is_traced_into_a_few_graphs(name, request, monkeypatch):
    """The graphs run without Inductor, which would take minutes. A graph for each batch would be too many."""
    fixture, overrides = TRACED_CASES[name]
    project, backend, real_compile = (
        request.getfixturevalue(fixture),
        CompileCounterWithBackend("aot_eager"),
        torch.compile,
    )
    monkeypatch.setattr(
        torch, "compile", lambda method, dynamic, **_: real_compile(method, backend=backend, dynamic=dynamic)
    )
    expected = project.fit(*overrides, end=DAY2)
    result = project.fit(*overrides, "train.compile=true", end=DAY2, restart=True)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
    assert 0 < backend.frame_count <= 6


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_applies_to_training_steps_on_a_gpu_alone(shop, monkeypatch, tf32):
    real_forward, matmul, allowed = DeepFM.forward, torch.backends.cuda.matmul, set()

    def forward(model, embeddings, numbers):
        allowed.add((model.training, matmul.allow_tf32))
        return real_forward(model, embeddings, numbers)

    monkeypatch.setattr(DeepFM, "forward", forward)
    with emulated_gpu():
        shop.fit(f"train.tf32={tf32}", "train.batch_size=512", end=DAY2)
    assert allowed == {(True, tf32), (False, False)} and not matmul.allow_tf32


def test_a_missing_compiler_is_named_before_training(shared_listens, shared_shop, monkeypatch):
    hstu, deepfm = new_model(shared_listens.load(*VARIANTS["hstu"])), new_model(shared_shop.load())
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    monkeypatch.setenv("PATH", "")
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    require_compiler(hstu, cpu, compiles=False)
    require_compiler(deepfm, cuda, compiles=False)
    with pytest.raises(RecmillError, match="HSTU's attention uses Triton.*Install gcc"):
        require_compiler(hstu, cuda, compiles=False)
    with pytest.raises(RecmillError, match=r"train.compile needs a C\+\+ compiler"):
        require_compiler(deepfm, cpu, compiles=True)
