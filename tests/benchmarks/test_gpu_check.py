"""`make gpu-check`, with the CPU as its device."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import attention, parts, training
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import PARTS, CheckPart, run_part
from benchmarks.gpu.results import CheckResult, check_errors
from tests.support.paths import ROOT
from trainer.step.train_step import TrainStep

CPU = torch.device("cpu")


@pytest.mark.slow
def test_the_check_passes_on_a_cpu_without_spark_or_mlflow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(pyspark=None, mlflow=None)\n")
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--device cpu --report {tmp_path}/report.md"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    head, *sections = (tmp_path / "report.md").read_text().split("\n## ")
    assert f"torch: {torch.__version__.partition('+')[0]}" in head
    for (name, part), section in zip(PARTS.items(), sections, strict=True):
        status = "skipped" if name == "tests" else "measured" if name.endswith("speed") else "passed"
        assert section.startswith(part.title) and f"| {status} |" in section


class EvaluatingWorker(parts.WorkerProcess):
    """Evaluates a part's `function` as an expression, in a real process that need not import torch."""

    def call(self, function, arguments, seconds):
        if function is parts.describe_machine:
            return {}
        return [check_errors("error", {"value": super().call(eval, (arguments[0].function,), seconds)}, 0.1)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("0.5", "value 5.0e-01 (limit 0.1)"),
        ("float('nan')", "value nan"),
        ("1 / 0", "ZeroDivisionError"),
        ("__import__('os')._exit(9)", "ended with status 9"),
    ],
)
def test_a_failure_is_reported_and_the_next_part_still_runs(fault, message, monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.gpu.__main__.WorkerProcess", EvaluatingWorker)
    monkeypatch.setattr(
        "benchmarks.gpu.__main__.PARTS", {"a": CheckPart("A", fault, ()), "b": CheckPart("B", "0.0", ())}
    )
    assert main(["--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert message in report and "1 passed, 1 failed" in report


def test_a_part_that_hangs_is_given_up():
    worker = parts.WorkerProcess()
    with pytest.raises(ChildProcessError, match="time limit"):
        worker.call(eval, ("__import__('signal').pause()",), 0)
    worker.stop()


def test_a_part_is_skipped_by_the_name_of_what_it_lacks(monkeypatch):
    part = CheckPart("A", "attention:agreement", ("numpy", "no_such_library"))
    assert run_part(part, "cpu") == [CheckResult("skipped", "all", "needs no_such_library")]
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
    for name in ("training", "training-speed", "serving"):
        (result,) = run_part(PARTS[name], "cuda")
        assert result.status == "skipped" and "fbgemm's CUDA build" in result.detail


def test_an_attention_that_is_slightly_wrong_fails(monkeypatch):
    monkeypatch.setattr(attention, "attention", lambda *arguments, real=attention.attention: real(*arguments) * 1.02)
    assert {result.status for result in attention.agreement(CPU)} == {"failed"}


def test_a_step_that_is_slightly_wrong_on_the_device_fails(monkeypatch):
    references = []

    def rescale(train_step, table_gradient, scale):
        references[:] = references or [train_step]  # the first to train
        if train_step is not references[0]:
            table_gradient *= 1.01

    monkeypatch.setattr(TrainStep, "_unscale_and_clip", rescale)
    result = next(training.agreement(CPU, tables_in_files=True))
    assert (result.status, result.name) == ("failed", "dlrm, fp32") and "(limit 0.001)" in result.detail
