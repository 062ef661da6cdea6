"""When the stream saves, and that each event is trained on exactly once across crashes and ranks."""

import json
import signal
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file

import recmill
from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, interrupted_before_step, read_checkpoint
from tests.support.commands import start_recmill
from tests.support.project import DAY1, DAY2, DAY3, DAY4, hash_key
from tests.support.servers import eventually
from tests.support.simulated.shop import DAY_ROWS
from tests.support.streams import CHAMPION_STEPS
from trainer.checkpoint.writer import CheckpointWriter
from trainer.step.train_step import TrainStep

SAVE_OFTEN = "stream.checkpoint.every_steps=5"


def saved_rows(streaming_shop):
    return streaming_shop.saved_progress()["counts"]["trained_rows"]


def assert_trained_on_each_event_once(streaming_shop):
    """The ZCH map of the items counts every event, including the two days that the champion trained on."""
    records = load_file(streaming_shop.newest_checkpoint / "stream-items.safetensors")["owners"].tolist()
    events_of_item = Counter(event["item"] for event in streaming_shop.events(DAY1, DAY2, DAY3, DAY4))
    expected = {hash_key(f"{item:02d}"): events_of_item[f"{item:02d}"] for item in range(20)}
    assert {key: count for key, count, *_ in records} == expected
    assert saved_rows(streaming_shop) == 2 * DAY_ROWS


@pytest.mark.slow
def test_after_crashes_the_weights_equal_those_of_an_uninterrupted_stream(streaming_shop, monkeypatch):
    streaming_shop.send(streaming_shop.events(DAY3, DAY4))
    streaming_shop.stream(SAVE_OFTEN)
    uninterrupted = read_checkpoint(streaming_shop, streaming_shop.checkpoints)

    # With a checkpoint due every 5 steps, it crashes early, twice in quick succession, and near the end.
    for attempt, step in enumerate((3, 18, 19, 41)):
        with interrupted_before_step(monkeypatch, CHAMPION_STEPS + step):
            streaming_shop.stream(SAVE_OFTEN, restart=attempt == 0)
    assert 0 < streaming_shop.stream(SAVE_OFTEN)["trained_rows"] < 2 * DAY_ROWS
    assert_same_tensors(read_checkpoint(streaming_shop, streaming_shop.checkpoints), uninterrupted)
    assert_trained_on_each_event_once(streaming_shop)


@pytest.mark.slow
def test_two_ranks_that_are_killed_and_restarted_train_on_each_event_once(streaming_shop):
    events, reloader = streaming_shop.events(DAY3, DAY4), streaming_shop.reloader()

    def start_stream(*overrides):
        quick = ["stream.wait_seconds=0.1", "stream.publish_seconds=0.3"]
        lenient_gate_overrides = ["train.dense_optimizer.lr=0.0001", "promote.max_auc_drop=1"]
        settings = [f"--set={override}" for override in (*overrides, *quick, *lenient_gate_overrides)]
        return start_recmill("stream", streaming_shop.path, "--json", "--nproc=2", *settings)

    def has_published(job, rows):
        assert job.poll() is None, job.stderr
        reloader.poll()
        delta = reloader.current.scorer.delta
        return delta and delta[1].trained_rows == rows

    # Partition 1, which is the second rank's only one, stays empty at first.
    streaming_shop.broker.send(
        ((0, 2)[index % 2], json.dumps(event).encode()) for index, event in enumerate(events[:1000])
    )
    with start_stream("train.sharding=row_wise", "stream.checkpoint.every_steps=55") as job:
        eventually(lambda: has_published(job, 1000) and saved_rows(streaming_shop))
        with pytest.raises(RecmillError, match="recmill stream is writing"):
            streaming_shop.stream()
        job.kill()
        job.wait()
    assert 0 < saved_rows(streaming_shop) < 1000

    streaming_shop.send(events[1000:])
    with start_stream("train.sharding=column_wise") as job:
        eventually(lambda: has_published(job, 2 * DAY_ROWS))
        job.send_signal(signal.SIGINT)
        stdout, stderr = job.communicate(timeout=120)
        assert job.returncode == 0, stderr
    assert json.loads(stdout)["lag"] == 0
    assert_trained_on_each_event_once(streaming_shop)
    assert reloader.current.scorer.predict(events) == recmill.load_model(streaming_shop.export_in_full()).predict(
        events
    )


def record_saved_steps(monkeypatch, background_checkpoint=None):
    """Returns a list that gets the step of each checkpoint, and makes the stream read chunks of 64 rows.

    Training waits for every checkpoint but the one whose number is `background_checkpoint`.
    """
    saved_steps, real_save = [], CheckpointWriter.save

    def save(writer, *arguments, **keywords):
        saved_steps.append(writer.train_step.steps)
        record = real_save(writer, *arguments, **keywords)
        if record.number != background_checkpoint:
            writer.wait()
        return record

    monkeypatch.setattr(CheckpointWriter, "save", save)
    monkeypatch.setattr("trainer.stream.loop.CHUNK_ROWS", 64)
    return saved_steps


@pytest.mark.slow
def test_checkpoints_follow_event_time_and_a_slow_one_does_not_stall_training(streaming_shop, monkeypatch):
    streaming_shop.send(streaming_shop.events(DAY3, DAY4))
    with monkeypatch.context() as patch:
        saved_steps = record_saved_steps(patch)
        streaming_shop.stream("stream.checkpoint.every_event_minutes=720")
    # A day takes 24 steps, so 720 minutes of events take about 12.
    assert np.diff(saved_steps).tolist() == pytest.approx([1, 12, 12, 12, 11], abs=1.5)
    assert len(checkpoint_records(streaming_shop, streaming_shop.checkpoints)) == 2

    last_step, steps_taken = saved_steps[-1], []
    real_write, real_step = CheckpointWriter._write, TrainStep.step

    def write(writer, record, *arguments):
        if record.number == 2:  # it blocks until the last step, so checkpoints due meanwhile are skipped
            eventually(lambda: CHAMPION_STEPS + len(steps_taken) == last_step)
        real_write(writer, record, *arguments)

    def step(train_step, batch):
        steps_taken.append(train_step.steps)
        return real_step(train_step, batch)

    monkeypatch.setattr(CheckpointWriter, "_write", write)
    monkeypatch.setattr(TrainStep, "step", step)
    saved_steps = record_saved_steps(monkeypatch, background_checkpoint=2)
    assert streaming_shop.stream(SAVE_OFTEN, restart=True)["checkpoint"] == 3
    assert saved_steps == [CHAMPION_STEPS, 50, last_step]  # 50 is the first multiple of 5 after the champion's steps
    assert_trained_on_each_event_once(streaming_shop)
