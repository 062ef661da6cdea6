"""A GPU that torch cannot use stops training, and does not silently leave it on the CPU."""

import pytest
import torch

from features.runtime.errors import RecmillError
from trainer.step import devices


@pytest.fixture
def dev_folder(monkeypatch, tmp_path):
    """A stand-in for /dev, on a machine whose NVIDIA driver is too old for torch."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path, raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    return tmp_path


@pytest.mark.parametrize("wanted", ["auto", "cuda"])
def test_an_unusable_gpu_is_refused_with_torchs_reason(dev_folder, wanted):
    (dev_folder / "nvidia3").touch()
    with pytest.raises(RecmillError, match=r"(?s)has an NVIDIA GPU.*driver on your system is too old.*device to cpu"):
        devices.choose_device(wanted)
    assert devices.choose_device("cpu").type == "cpu"


def test_auto_takes_the_cpu_where_there_is_no_gpu_or_it_is_hidden(dev_folder, monkeypatch):
    assert devices.choose_device("auto").type == "cpu"
    (dev_folder / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"


@pytest.fixture
def a100(monkeypatch):
    """Makes torch report one A100, and fbgemm its CUDA build."""
    answers = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_capability": (8, 0)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")


@pytest.mark.parametrize("capability", [(7, 5), (10, 3), (12, 0)])
def test_a_gpu_that_fbgemm_has_no_kernels_for_is_refused(a100, monkeypatch, capability):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice.")

    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(torch.ops.fbgemm, "asynchronous_complete_cumsum", no_kernel)
    for supported in [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, supported=supported: supported)
        assert devices.choose_device("auto").type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    with pytest.raises(RecmillError, match=rf"(?s)this Card.* is {capability[0]}\.{capability[1]}.*no kernel image"):
        devices.choose_device("auto")

    # A build from source has the kernels.
    monkeypatch.setattr(torch.ops.fbgemm, "asynchronous_complete_cumsum", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    assert devices.choose_device("auto").type == "cuda"


def test_more_ranks_than_gpus_are_refused(a100, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(RecmillError, match="LOCAL_RANK is 1, but torch finds 1 GPU"):
        devices.choose_device("auto")


def test_the_device_follows_the_machine(a100, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device("auto").type == "cpu"
    with pytest.raises(RecmillError, match="finds no GPU"):
        devices.choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
    with pytest.raises(RecmillError, match="pip install fbgemm-gpu==1.8.0"):
        devices.choose_device("auto")
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    assert [devices.choose_device(wanted).type for wanted in ("auto", "cpu")] == ["cuda", "cpu"]
