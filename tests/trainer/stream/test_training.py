"""Crashes, ranks, metrics, and moving on to the next daily model."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from mlflow import MlflowClient
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score

import recmill
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.support.checkpoints import (
    assert_same_tensors,
    before_step,
    checkpoint_records,
    interrupted_before_step,
    read_checkpoint,
)
from tests.support.project import DAY3, DAY4, hash_key
from tests.support.servers import eventually
from tests.support.simulated.shop import DAY_ROWS
from trainer.checkpoint.writer import CheckpointWriter
from trainer.step.train_step import TrainStep

OFTEN = "stream.checkpoint.every_steps=5"
SGD = ["train.dense_optimizer.lr=0.0001", "promote.max_auc_drop=1"]
DAILY_STEPS = 48


def progress(live, index=-1):
    folder = live.checkpoints / checkpoint_records(live, live.checkpoints)[index]["folder"]
    return json.loads((folder / "stream.json").read_text())


def item_counts(live):
    """How often the stream's map has counted each item."""
    folder = live.checkpoints / checkpoint_records(live, live.checkpoints)[-1]["folder"]
    return {key: count for key, count, *_ in load_file(folder / "stream-items.safetensors")["owners"].tolist()}


def assert_each_event_once(live):
    every = live.events("2025-03-01", "2025-03-02", DAY3, DAY4)
    assert item_counts(live) == {
        hash_key(f"{n:02d}"): sum(row["item"] == f"{n:02d}" for row in every) for n in range(20)
    }
    assert progress(live)["counts"]["trained_rows"] == 2 * DAY_ROWS


def started(live, *arguments):
    command = [sys.executable, "-P", "-m", "recmill", "stream", live.path, "--json", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_after_crashes_it_ends_with_the_very_weights_of_an_unbroken_stream(live, monkeypatch):
    live.send(live.events(DAY3, DAY4))
    live.stream(OFTEN)
    unbroken = read_checkpoint(live, live.checkpoints)

    for number, step in enumerate((3, 18, 19, 41)):
        with interrupted_before_step(monkeypatch, DAILY_STEPS + step):
            live.stream(OFTEN, restart=not number)
    assert 0 < live.stream(OFTEN)["trained_rows"] < 2 * DAY_ROWS
    assert_same_tensors(read_checkpoint(live, live.checkpoints), unbroken)
    assert_each_event_once(live)


@pytest.mark.slow
def test_killed_and_started_again_on_two_ranks_it_has_taken_every_event_once(live):
    """The second rank's only partition stays empty at first."""
    rows = live.events(DAY3, DAY4)
    live.broker.send((2 * (n % 2), json.dumps(row).encode()) for n, row in enumerate(rows[:1000]))
    quick = [f"--set={own}" for own in ("stream.wait_seconds=0.1", "stream.publish_seconds=0.3", *SGD)]

    def published(job, count):
        assert job.poll() is None, job.stderr.read()
        follower.poll()
        return follower.current.scorer.delta and follower.current.scorer.delta[1].trained_rows == count

    follower = live.follower()
    with started(
        live, "--nproc=2", "--set=train.sharding=row_wise", "--set=stream.checkpoint.every_steps=55", *quick
    ) as job:
        try:
            eventually(lambda: published(job, 1000) and progress(live)["counts"]["trained_rows"])
            with pytest.raises(RecmillError, match="recmill stream is writing"):
                live.stream()
        finally:
            job.kill()
    assert 0 < progress(live)["counts"]["trained_rows"] < 1000

    live.send(rows[1000:])
    with started(live, "--nproc=2", "--set=train.sharding=column_wise", *quick) as job:
        try:
            eventually(lambda: published(job, 2 * DAY_ROWS))
        finally:
            job.send_signal(signal.SIGINT)
        printed, said = job.communicate(timeout=120)
    assert job.returncode == 0 and json.loads(printed)["lag"] == 0, said
    assert_each_event_once(live)
    commands.export(live.load(), output=str(live.folder / "full"), streamed=True)
    assert follower.current.scorer.predict(rows) == recmill.load_model(str(live.folder / "full")).predict(rows)


def test_each_batch_is_scored_before_it_is_learnt_and_mlflow_gets_that_and_the_lag(live):
    rows, tracking = live.events(DAY3), live.load().tracking_uri
    live.send(rows[:64])
    first, labels = live.stream(), [row["clicked"] for row in rows]
    daily = recmill.load_model("models:/test/1", tracking).predict(rows)["score"].to_numpy()
    assert first["daily_metrics"]["logloss"] == pytest.approx(log_loss(labels[:64], daily[:64]), rel=1e-5)
    assert first["metrics"] == pytest.approx(first["daily_metrics"], rel=1e-5)

    live.send(rows[64:])
    result = live.stream()
    assert result["daily_metrics"]["auc"] == pytest.approx(roc_auc_score(labels, daily), abs=1e-5)
    assert result["metrics"]["auc"] > result["daily_metrics"]["auc"]
    logged = MlflowClient(tracking).get_run(result["run_id"])
    assert logged.info.status == "FINISHED" and logged.data.metrics["auc"] == result["metrics"]["auc"]
    assert {name: logged.data.metrics[name] for name in ("lag", "trained_rows", "held")} == {
        "lag": 0,
        "trained_rows": DAY_ROWS,
        "held": 0,
    }


def test_checkpoints_follow_event_time_and_a_slow_one_holds_nothing_up(live, monkeypatch):
    saved, steps, slow = [], [], None

    def save(writer, *given, real=CheckpointWriter.save, **more):
        saved.append(writer.learner.steps)
        record = real(writer, *given, **more)
        if record.number != slow:
            writer.wait()
        return record

    live.send(live.events(DAY3, DAY4))
    monkeypatch.setattr("trainer.stream.loop.CHUNK_ROWS", 64)
    monkeypatch.setattr(CheckpointWriter, "save", save)
    live.stream("stream.checkpoint.every_event_minutes=720")
    assert (
        np.diff(saved).tolist() == pytest.approx([1, 12, 12, 12, 11], abs=1.5)
        and len(checkpoint_records(live, live.checkpoints)) == 2
    )
    last, slow = saved[-1], 2
    saved.clear()

    def write(writer, record, *given, real=CheckpointWriter._write):
        if record.number == slow:  # it lasts until the final step, so every one that falls due meanwhile is left out
            eventually(lambda: DAILY_STEPS + len(steps) == last)
        real(writer, record, *given)

    monkeypatch.setattr(CheckpointWriter, "_write", write)
    monkeypatch.setattr(TrainStep, "step", lambda *given, real=TrainStep.step: (steps.append(1), real(*given))[1])
    assert live.stream(OFTEN, restart=True)["checkpoint"] == 3
    assert saved == [DAILY_STEPS, 50, last]
    assert_each_event_once(live)


def test_it_moves_to_a_new_champion_and_replays_from_the_end_of_its_data(live, monkeypatch):
    live.send(live.events(DAY3, DAY4))
    live.stream()
    follower, old = live.follower(), live.checkpoints
    assert live.train()["version"] == 2 and live.stream()["version"] == 1

    live.send(live.events(DAY4)[-1:])
    with monkeypatch.context() as patch:
        before_step(
            patch, checkpoint_records(live, old)[-1]["steps"] + 1, lambda: commands.promote(live.load(), force=True)
        )
        result = live.stream()
    assert (result["version"], result["rows_since_version"], result["passed_over"]) == (2, DAY_ROWS + 1, DAY_ROWS)
    assert not old.exists() and not live.deltas(1) and follower.poll()
    assert (follower.current.version, follower.current.scorer.delta[1].trained_rows) == (2, DAY_ROWS + 1)


def test_a_rollback_drops_the_deltas_and_the_stream_passes_over_the_excluded_day(live):
    live.send(live.events(DAY3, DAY4))
    live.stream()
    follower = live.follower()
    commands.rollback(live.load(), 1, [DAY3])
    assert follower.poll() and follower.current.scorer.delta is None
    result = live.stream("promote.max_auc_drop=1")
    assert (result["rows_since_version"], result["passed_over"], progress(live)["days"]) == (DAY_ROWS, DAY_ROWS, [DAY4])


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("stream=null", "has no `stream:`"),
        ("name=other", "no daily model"),
        ("labels.click=clicked and hash(item) > 0", 'only Spark can work out "HASH\\(item\\)"'),
        ("features.price.normalizer=zscore", "pipeline has changed"),
        ("model.embedding_dim=8", "pipeline has changed"),
        ("features.user.zch.size=128", "another shape"),
        ("stream.folder=store/live", "must not write"),
        ("stream.options.sasl.password=${NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE, which is not set"),
    ],
)
def test_what_it_cannot_do_is_refused_before_anything_is_written(live, override, problem):
    with pytest.raises(RecmillError, match=problem):
        live.stream(override)
    assert not list(live.folder.glob("store*/**/stream.json"))
