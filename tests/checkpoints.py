"""Reads checkpoints as docs/store.md describes them."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from trainer.loop.train_step import TrainStep


def records(project, name="test"):
    paths = sorted((project.folder / "store/checkpoints" / name).glob("_checkpoint-*.json"))
    return [json.loads(path.read_text()) for path in paths]


def checkpoint(project, name="test", index=-1):
    """Every tensor, with each table whole, or if it is sparse with the `rows` that it has."""
    folder, pieces = project.folder / "store/checkpoints" / name / records(project, name)[index]["folder"], {}
    for file in folder.glob("*.safetensors"):
        stem, row, column = [*file.stem.split("."), 0, 0][:3]
        for part, tensor in load_file(file).items():
            pieces.setdefault(f"{stem}/{part}", {}).setdefault(int(column), {})[int(row)] = (
                tensor + int(row) if part == "rows" else tensor
            )
    found = {}
    for key, columns in pieces.items():
        strips = [[own[row] for row in sorted(own)] for _, own in sorted(columns.items())]
        strips = [torch.cat(strip) if len(strip) > 1 else strip[0] for strip in strips]
        found[key] = torch.cat(strips, 1) if len(strips) > 1 else strips[0]
    return found


def assert_same(ours, theirs, tolerance=0):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def at_step(monkeypatch, step, action):
    def stepping(learner, *arguments, real=TrainStep.step):
        if learner.steps + 1 == step:
            action()
        return real(learner, *arguments)

    monkeypatch.setattr(TrainStep, "step", stepping)


@contextmanager
def interrupted_at(monkeypatch, step):
    def stop():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, step, stop)
        yield patch
