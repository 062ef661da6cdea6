"""Remote readers on the tests' own Ray, against reading in this process."""

import os
import signal

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from features.store.store import Store
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from trainer.cluster.readers import RETRIES, RemoteReaders, next_reader_count
from trainer.config.sections.train import ReadersSpec
from trainer.config.segments import ReadOrder, Segment
from trainer.data.stored_rows import StoredRows


def batches(project, remote, store=None, **options):
    manifests = project.store.manifests()
    rows = StoredRows(store or project.store, manifests, project.load().data, "click")
    rows.readers = remote
    maps = {"user": project.zch_row_keys(str(max(manifests)), "user")}
    return rows.batches(list(map(Segment, manifests)), ["click", "__row_id"], maps, 100, **options)


def readers(least=2, most=3):
    return RemoteReaders(ReadersSpec(least=least, most=most), 600)


def assert_same_batches(actual, expected):
    assert len(actual) == len(expected) > 10
    for one, other in zip(actual, expected, strict=True):
        assert one.position == other.position and one.extras.equals(other.extras)
        np.testing.assert_equal(vars(one.packed), vars(other.packed))


def store_that_kills_readers(project, day, kill_count):
    """Returns a store that kills the first `kill_count` readers of a day, and a folder with a file for each."""
    killed_pids = project.folder / "killed_pids"
    killed_pids.mkdir()

    class KillingStore(Store):
        def read_row_group(self, asked_day, *others):
            if str(asked_day) == day and len(list(killed_pids.iterdir())) < kill_count:
                (killed_pids / str(os.getpid())).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().read_row_group(asked_day, *others)

    return KillingStore(str(project.folder / "store")), killed_pids


@pytest.mark.parametrize(
    "options",
    [{}, {"max_ids": 150, "position": 1777}, {"order": ReadOrder(3, True, 2, 0.5), "epoch": 1, "position": 200}],
    ids=["in order", "by cost", "shuffled and thinned"],
)
@pytest.mark.slow
def test_remote_readers_give_exactly_the_local_batches(embedded_ray, shared_shop, options):
    assert_same_batches(list(batches(shared_shop, readers(), **options)), list(batches(shared_shop, None, **options)))


@pytest.mark.slow
def test_a_killed_readers_window_is_read_again(embedded_ray, shop):
    store, killed_pids = store_that_kills_readers(shop, "2025-03-03", 1)
    assert_same_batches(list(batches(shop, readers(), store)), list(batches(shop, None)))
    assert len(list(killed_pids.iterdir())) == 1


@pytest.mark.slow
def test_a_window_that_kills_every_reader_is_named(embedded_ray, shop):
    store, killed_pids = store_that_kills_readers(shop, "2025-03-02", 100)
    with pytest.raises(RecmillError, match="The reader of 2025-03-02 was lost 4 times"):
        list(batches(shop, readers(), store))
    assert len(list(killed_pids.iterdir())) == RETRIES + 1


@pytest.mark.slow
def test_a_damaged_file_is_named(embedded_ray, shop):
    path = next(shop.folder.glob("store/features/dt=2025-03-02/*.parquet"))
    path.write_bytes(b"x" * path.stat().st_size)
    with pytest.raises(RecmillError, match=path.name):
        list(batches(shop, readers()))


@pytest.mark.slow
def test_no_more_is_read_ahead_than_there_are_readers(embedded_ray, shared_shop, monkeypatch):
    remote, tasks_started = readers(1, 1), []
    start = remote._task.remote
    monkeypatch.setattr(remote._task, "remote", lambda *arguments: tasks_started.append(1) or start(*arguments))
    seen = {(rows.position - 1) // 1503: len(tasks_started) for rows in batches(shared_shop, remote)}
    assert seen == {0: 2, 1: 3, 2: 4, 3: 4}


@pytest.mark.parametrize(("reading", "enough"), [(0.5, 1), (2.5, 3), (5.5, 6), (30, 8)])
def test_the_number_of_readers_follows_the_wait(reading, enough):
    """Simulated: a window takes `reading` to read, and 1 to train on."""
    spec, count, now, last_arrival, finish_times, counts = ReadersSpec(most=8), 8 if enough == 1 else 1, 0, None, [], []
    for _ in range(100):
        finish_times += [now + reading] * (count - len(finish_times))
        wait_start, now = now, max(now, finish_times.pop(0))
        if last_arrival:
            count = next_reader_count(
                count, (now - wait_start) / (now - last_arrival), sum(end <= now for end in finish_times), spec
            )
        finish_times += [now + reading] * (count - len(finish_times))
        last_arrival, now = now, now + 1
        counts.append(count)
    assert enough - 1 <= np.median(counts[50:]) <= min(8, enough + 2)


@pytest.mark.slow
def test_a_job_trains_the_same_model_with_remote_readers(shop, fit_on_servers):
    settings = ["train.epochs=2", "train.split={type: last_event, by: user}"]
    fit_on_servers(shop, *settings, "name=local")
    assert fit_on_servers(shop, *settings, "train.readers={least: 2}")["usage"]["readers_max"] >= 2
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "local"))
