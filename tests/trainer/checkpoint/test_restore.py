"""Training that is stopped or rewound ends as an unbroken job would."""

import os
import re
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from features.runtime.errors import JobStopped, RecmillError
from tests.support.checkpoints import assert_same_tensors, before_step, checkpoint_records, read_checkpoint
from tests.support.project import DAY1_START, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS
from trainer.checkpoint import writer
from trainer.models.ranking.deepfm import DeepFM
from trainer.tracking.connection import connected

DECAY = "train.schedule={type: exponential, warmup_steps: 3, steps: 40}"


def run_statuses(project):
    with connected(project.load().tracking_uri) as client:
        runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    return [run.info.status for run in reversed(runs)]


def fit_until_sigterm(shop, monkeypatch, step, *overrides):
    with monkeypatch.context() as patch, pytest.raises(JobStopped):
        before_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
        shop.fit(*overrides)


@pytest.mark.parametrize(
    ("file", "key", "message"),
    [
        ("dense", "gone.weight", 'weight "gone.weight", which matches nothing'),
        ("optimizer", "gone.weight/exp_avg", 'optimizer state "gone.weight/exp_avg", which matches nothing'),
    ],
)
def test_a_stored_tensor_that_matches_nothing_is_an_error(shop, file, key, message):
    shop.fit(end=DAY2)
    (path,) = shop.folder.glob(f"store/checkpoints/test/*/{file}.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {key: torch.zeros(1)}, path)
    with pytest.raises(RecmillError, match=message):
        shop.fit()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.pipelined=true", "train.batch_cost=150", "train.dense_optimizer.type=rmsprop"],
        ["train.epochs=2", "train.negative_rate=0.5", "train.precision=fp16", "train.table_precision=fp16"],
    ],
    ids=["by day", "epochs"],
)
def test_sigterm_saves_and_the_next_run_ends_as_an_unbroken_one(shop, monkeypatch, settings):
    def with_dropout(model, embeddings, numbers, real=DeepFM.forward):
        return real(model, torch.nn.functional.dropout(embeddings, 0.1, model.training), numbers)

    monkeypatch.setattr(DeepFM, "forward", with_dropout)
    monkeypatch.setattr(writer, "PIECE_BYTES", 4000)
    uninterrupted = shop.fit(DECAY, *settings, "name=whole")
    for step in (10, 70):
        with (
            monkeypatch.context() as patch,
            pytest.raises(JobStopped, match=f"at step ({step + 1}|{step + 2}), with checkpoint"),
        ):
            before_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
            shop.train(DECAY, *settings)
    assert shop.train(DECAY, *settings)["metrics"] == uninterrupted["metrics"]
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert run_statuses(shop) == ["FINISHED"]
    assert [(record["number"], len(record["pieces"]["user"]) > 1) for record in checkpoint_records(shop)] == [(3, True)]


@pytest.mark.slow
def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(shop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="diverged at step 30"):
        before_step(patch, 30, lambda: patch.setattr(DeepFM, "forward", lambda _, e, __: e.sum(1)[:, :1] * np.nan))
        shop.train("train.checkpoint.every_steps=7")
    assert [record["steps"] for record in checkpoint_records(shop)] == [28]
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(shop).values())
    assert shop.evaluate(checkpoint="latest")["days"] == [DAY3, DAY4]
    assert shop.gc("retention.days=1")["kept_for"] == {"test": [DAY2, DAY3]}
    assert run_statuses(shop) == ["FAILED"]
    assert shop.train()["trained_rows"] == 2 * DAY_ROWS - 4 * 64
    assert run_statuses(shop) == ["FINISHED"]


@pytest.mark.slow
def test_a_day_rebuilt_by_force_is_reported_and_a_rewind_learns_it_anew(shop, capsys):
    shop.fit(end=DAY2)
    shop.fit()
    shop.write_events(DAY2, ts=np.full(99, DAY1_START + 86_400), user=range(99), item=["01"] * 99, price=np.ones(99))
    shop.fg(day=DAY2, rebuild=True)
    assert shop.train()["trained_rows"] == 0
    assert re.search(f"rows of {DAY2} have changed since .* add --rewind", capsys.readouterr().err)
    assert shop.fit(rewind=True)["trained_rows"] == 99 + DAY_ROWS
    assert "Going back to checkpoint 1" in capsys.readouterr().err
    shop.fit("name=whole")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert "Warning" not in capsys.readouterr().err


def test_an_interrupted_phase_keeps_its_negative_sampling_and_takes_the_new_epoch_count(shop, monkeypatch):
    thinned = ["train.shuffle=true", "train.negative_rate=0.2"]
    shop.fit(*thinned, "name=whole", "train.epochs=2")
    fit_until_sigterm(shop, monkeypatch, 3, *thinned, "train.epochs=5")
    assert shop.fit("name=tuned", init_from="test")["trained_rows"] == 3 * DAY_ROWS
    shop.fit("train.epochs=2")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))


def test_a_job_that_would_lose_days_or_train_at_a_rate_of_zero_is_refused(shop):
    shop.fit(end=DAY2)
    with pytest.raises(RecmillError, match="After 24 steps the schedule has brought a learning rate down to 0"):
        shop.fit("train.schedule={type: cosine, steps: 24}")
    shop.fit("train.holdout=0d")
    shop.gc("retention.days=1")
    shop.write_events(DAY4, ts=[DAY1_START + 3 * 86_400], user=[1], item=["01"], price=[1.0])
    shop.fg(day=DAY4)
    with pytest.raises(RecmillError, match="Cannot rewind.*use --restart"):
        shop.fit(rewind=True)
