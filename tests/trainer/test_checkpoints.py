"""Stopping and going on, retention, rewinding and fine-tuning."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

from features.io.locations import Location
from features.runtime.errors import JobStopped, RecmillError
from tests.support.checkpoints import assert_same_tensors, before_step, checkpoint_records, read_checkpoint
from tests.support.project import DAY2, DAY3, DAY4, MIDNIGHT, Project, hash_key, nth_day
from tests.support.simulated.shop import DAY_ROWS
from trainer.checkpoint import writer as writing
from trainer.models.ranking.deepfm import DeepFM
from trainer.tracking.connection import connected

DECAY = "train.schedule={type: exponential, warmup_steps: 3, steps: 40}"


def statuses(project):
    with connected(project.load().tracking_uri) as client:
        return [run.info.status for run in client.search_runs([client.get_experiment_by_name("test").experiment_id])][
            ::-1
        ]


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
    monkeypatch.setattr(writing, "PIECE_BYTES", 4000)
    whole = shop.train(DECAY, *settings, "name=whole")
    for step in (10, 70):
        with (
            monkeypatch.context() as patch,
            pytest.raises(JobStopped, match=f"at step ({step + 1}|{step + 2}), with checkpoint"),
        ):
            before_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
            shop.train(DECAY, *settings)
    assert shop.train(DECAY, *settings)["metrics"] == whole["metrics"]
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert statuses(shop) == ["FINISHED"]
    assert [(each["number"], len(each["pieces"]["user"]) > 1) for each in checkpoint_records(shop)] == [(3, True)]


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(shop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="diverged at step 30"):
        before_step(patch, 30, lambda: patch.setattr(DeepFM, "forward", lambda _, e, __: e.sum(1)[:, :1] * np.nan))
        shop.train("train.checkpoint.every_steps=7")
    assert [each["steps"] for each in checkpoint_records(shop)] == [28]
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(shop).values())
    assert shop.evaluate(checkpoint="latest")["days"] == [DAY3, DAY4]
    assert shop.gc("retention.days=1")["kept_for"] == {"test": [DAY2, DAY3]}
    assert statuses(shop) == ["FAILED"]
    assert shop.train()["trained_rows"] == 2 * DAY_ROWS - 4 * 64
    assert statuses(shop) == ["FINISHED"]


def test_a_checkpoint_is_written_while_training_goes_on_and_a_failed_one_leaves_nothing(shop, monkeypatch):
    went_on = threading.Event()

    def write(location, content, real=Location.write):
        assert went_on.wait(60) or "checkpoints" not in location.path
        if "000002-" in location.path and "table" in location.path:
            raise OSError("No space left on device")
        real(location, content)

    monkeypatch.setattr(Location, "write", write)
    before_step(monkeypatch, 15, went_on.set)
    with pytest.raises(
        RecmillError, match="Cannot write the checkpoint .*000002.*No space left.*before it still stands"
    ):
        shop.train("train.checkpoint.every_steps=10")
    assert sorted(path.name[:6] for path in shop.folder.glob("store/checkpoints/test/*")) == ["000001", "_check"]
    ten = read_checkpoint(shop)
    monkeypatch.undo()
    shop.train("name=other", "train.checkpoint={every_steps: 10, keep_last: 99}")
    assert_same_tensors(ten, read_checkpoint(shop, "other", 0))


def test_checkpoints_by_time_and_the_last_and_the_best_are_kept(shop):
    keep = "train.checkpoint={keep_last: 2, keep_best: 1, every_minutes: 1e-9}"
    best = shop.train("train.batch_size=128", end=DAY3)["metrics"]["auc"]
    assert shop.train(keep, "train.batch_size=512", "train.dense_optimizer.lr=3")["metrics"]["auc"] < best
    assert [each["number"] for each in checkpoint_records(shop)] == [1, 4, 5]
    assert shop.evaluate(checkpoint="best", day=DAY3)["metrics"]["auc"] == pytest.approx(best, abs=1e-6)


def test_a_day_rebuilt_by_force_is_reported_and_a_rewind_learns_it_anew(shop, capsys):
    shop.train(end=DAY2), shop.train()
    shop.day(DAY2, ts=np.full(99, MIDNIGHT + 86_400), user=range(99), item=["01"] * 99, price=np.ones(99))
    shop.fg(day=DAY2, rebuild=True)
    assert shop.train()["trained_rows"] == 0
    assert f"other rows of {DAY2} than the store now has. --rewind goes back" in capsys.readouterr().err
    assert shop.train(rewind=True)["trained_rows"] == 99 + DAY_ROWS
    assert "Going back to checkpoint 1" in capsys.readouterr().err
    shop.train("name=whole")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_fine_tuning_with_new_features_begins_with_the_old_models_scores(shop, model):
    old = shop.configure(model={"type": model}).train()
    added = {"kind": {"type": "id", "input": "item", "zch": {"size": 32}}, "cost": {"type": "raw", "input": "price"}}
    shop.configure(features=added | shop.sections["features"]).fg(rebuild=True)
    still = ["train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12", "name=tuned"]
    tuned = shop.train(*still, init_from="test")
    before, after = (shop.holdout_scores(each)["score"].to_numpy() for each in (old, tuned))
    # DeepFM's pairs take in the new field's first noise directly.
    np.testing.assert_allclose(after, before, atol=0.03 if model == "deepfm" else 1e-5)
    assert checkpoint_records(shop, "tuned")[0]["steps"] == 2 * checkpoint_records(shop)[0]["steps"]
    assert (
        read_checkpoint(shop, "tuned")["table-user/momentum1"] >= read_checkpoint(shop)["table-user/momentum1"]
    ).all()

    shop.train(
        *still,
        "train.sparse_optimizer.type=sgd",
        start=DAY3,
        init_from=f"{shop.store.root.path}/checkpoints/test@1",
        fresh_optimizer=True,
    )
    assert checkpoint_records(shop, "tuned")[-1]["steps"] == 24
    assert_same_tensors(
        read_checkpoint(shop, "tuned")["table-user/weight"], read_checkpoint(shop)["table-user/weight"], 1e-6
    )


def test_fine_tuning_on_the_same_store_goes_on_with_the_new_days(shop):
    shop.train(end=DAY3), shop.train()
    assert shop.train("name=tuned", init_from="test@1")["trained_rows"] == DAY_ROWS
    assert_same_tensors(read_checkpoint(shop, "tuned"), read_checkpoint(shop))
    for origin, overrides, message in [
        ("test", [], "has trained on all of these rows"),
        ("test@7", [], 'no checkpoint "7". It has 1, 2 and latest'),
        ("tset", [], "no checkpoints in .*tset"),
        ("test@1", ["train.sparse_optimizer.type=sgd"], "Add --fresh-optimizer"),
        ("test@1", ["model.embedding_dim=8"], "has vectors of 20 numbers, and this model's have 12"),
    ]:
        with pytest.raises(RecmillError, match=message):
            shop.train("name=other", *overrides, init_from=origin)


def stopped_at(shop, monkeypatch, step, *overrides, **days):
    with monkeypatch.context() as patch, pytest.raises(JobStopped):
        before_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
        shop.train(*overrides, **days)


def test_rows_under_way_keep_their_thinning_and_follow_the_epochs(shop, monkeypatch):
    thinned = ["train.shuffle=true", "train.negative_rate=0.2"]
    shop.train(*thinned, "name=whole", "train.epochs=2")
    stopped_at(shop, monkeypatch, 3, *thinned, "train.epochs=5")
    assert shop.train("name=tuned", init_from="test")["trained_rows"] == 3 * DAY_ROWS
    shop.train("train.epochs=2")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))


def test_fine_tuning_keeps_the_ids_of_later_days_and_holds_out_no_row_that_was_learnt(shop, tmp_path_factory):
    shop.train("train.holdout=0d")
    shop.fg("features.price.default=1", rebuild=True)
    assert shop.train("features.price.default=1", "name=tuned", init_from="test")["eval_rows"] == 0

    old, other = read_checkpoint(shop), Project(tmp_path_factory.mktemp("other"))
    other.day(nth_day(9), user=[2**53 + 50]), other.day(nth_day(10), user=2**53 + np.arange(30, 50)), other.fg()
    still = "train={holdout: 0d, sparse_optimizer: {lr: 1e-12}}"
    other.train(still, init_from=f"{shop.store.root.path}/checkpoints/test")
    new, keys = read_checkpoint(other), [hash_key(2**53 + user) for user in range(30, 51)]
    rows = [[each["table-user/keys"].tolist().index(own) for own in keys] for each in (old, new)]
    assert_same_tensors(new["table-user/weight"][rows[1]], old["table-user/weight"][rows[0]], 1e-6)


def test_a_job_that_would_lose_days_or_teach_nothing_is_refused(shop):
    shop.train(end=DAY2)
    with pytest.raises(RecmillError, match="After 24 steps the schedule has brought a rate down to 0"):
        shop.train("train.schedule={type: cosine, steps: 24}")
    shop.train("train.holdout=0d"), shop.gc("retention.days=1")
    shop.day(DAY4, ts=[MIDNIGHT + 3 * 86_400], user=[1], item=["01"], price=[1.0]), shop.fg(day=DAY4)
    with pytest.raises(RecmillError, match="Cannot rewind.*only --restart"):
        shop.train(rewind=True)
