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


def test_the_device_follows_the_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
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
