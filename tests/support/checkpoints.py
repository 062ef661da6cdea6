"""Reads checkpoints as docs/reference/stored-formats.md describes them, and interrupts training."""

import json
import re
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from trainer.step.train_step import TrainStep

# Adaptive optimizers magnify rounding errors, so runs that should end with the same weights use these overrides.
PLAIN_SGD = ["train.dense_optimizer={type: sgd, lr: 0.1, momentum: 0.5}", "train.sparse_optimizer={type: sgd, lr: 1}"]


def checkpoint_records(project, name="test"):
    """The JSON record of each of a model's checkpoints, the oldest first."""
    paths = sorted((project.folder / "store/checkpoints" / name).glob("_checkpoint-*.json"))
    return [json.loads(path.read_text()) for path in paths]


def read_checkpoint(project, name="test", index=-1):
    """Every tensor of a checkpoint by "file/tensor", with each table's shards and map files joined.

    A table that stores only some of its rows has their numbers in the tensor `rows`.
    """
    folder = project.folder / "store/checkpoints" / name / checkpoint_records(project, name)[index]["folder"]
    shards = defaultdict(lambda: defaultdict(dict))  # by key, first column and first row
    for file in folder.glob("*.safetensors"):
        stem, *offsets = file.stem.split(".")
        stem = re.sub("^map-", "table-", stem)
        first_row, first_column = map(int, [*offsets, 0, 0][:2])
        for tensor_name, tensor in load_file(file).items():
            shard = tensor + first_row if tensor_name == "rows" else tensor
            shards[f"{stem}/{tensor_name}"][first_column][first_row] = shard

    tensors = {}
    for key, by_column in shards.items():
        strips = {column: _join(by_row, dim=0) for column, by_row in by_column.items()}
        tensors[key] = _join(strips, dim=1)
    return tensors


def _join(by_offset, dim):
    pieces = [by_offset[offset] for offset in sorted(by_offset)]
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]  # a scalar cannot be concatenated


def assert_same_tensors(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def before_step(monkeypatch, step, action):
    """Has training call `action` just before its step of that number, counted from 1."""
    real_step = TrainStep.step

    def patched_step(train_step, *arguments):
        if train_step.steps + 1 == step:
            action()
        return real_step(train_step, *arguments)

    monkeypatch.setattr(TrainStep, "step", patched_step)


@contextmanager
def interrupted_before_step(monkeypatch, step):
    """Stops the training in the block with a KeyboardInterrupt. Yields a monkeypatch that ends with the block."""

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, step, interrupt)
        yield patch
