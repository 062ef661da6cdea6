import os
import signal

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from features.store.store import Store
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from trainer.cluster.readers import RETRIES, RemoteReaders, next_count
from trainer.config.sections.train import ReadersSpec
from trainer.config.segments import ReadOrder, Segment
from trainer.data.stored_rows import StoredRows


def batches(project, remote, store=None, **options):
    manifests = project.store.manifests()
    rows = StoredRows(store or project.store, manifests, project.load().data, "click")
    rows.readers = remote
    maps = {"user": project.owners(str(max(manifests)), "user")}
    return rows.batches(list(map(Segment, manifests)), ["click", "__row_id"], maps, 100, **options)


def readers(least=2, most=3):
    return RemoteReaders(ReadersSpec(least=least, most=most), 600, True, list)


def assert_alike(ours, theirs):
    assert len(ours) == len(theirs) > 10
    for one, other in zip(ours, theirs, strict=True):
        assert one.position == other.position and one.extras.equals(other.extras)
        np.testing.assert_equal(vars(one.packed), vars(other.packed))


def doomed(project, day, deaths):
    """A store whose reader is killed so many times in the midst of a day."""
    graves = project.folder / "graves"
    graves.mkdir()

    class Doomed(Store):
        def read_row_group(self, asked, *others):
            if str(asked) == day and len(list(graves.iterdir())) < deaths:
                (graves / str(os.getpid())).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().read_row_group(asked, *others)

    return Doomed(str(project.folder / "store")), graves


@pytest.mark.parametrize(
    "options",
    [{}, {"max_ids": 150, "position": 1777}, {"order": ReadOrder(3, True, 2, 0.5), "epoch": 1, "position": 200}],
    ids=["in order", "by cost", "shuffled and thinned"],
)
def test_they_give_exactly_the_local_batches(embedded, built, options):
    assert_alike(list(batches(built, readers(), **options)), list(batches(built, None, **options)))


def test_a_killed_readers_part_is_read_again(embedded, shop):
    store, graves = doomed(shop, "2025-03-03", 1)
    assert_alike(list(batches(shop, readers(), store)), list(batches(shop, None)))
    assert len(list(graves.iterdir())) == 1


@pytest.mark.slow
def test_a_part_that_kills_every_reader_is_named(embedded, shop):
    store, graves = doomed(shop, "2025-03-02", 100)
    with pytest.raises(RecmillError, match="The reader of 2025-03-02 was lost 4 times"):
        list(batches(shop, readers(), store))
    assert len(list(graves.iterdir())) == RETRIES + 1


def test_a_damaged_file_is_named(embedded, shop):
    path = next(shop.folder.glob("store/features/dt=2025-03-02/*.parquet"))
    path.write_bytes(b"x" * path.stat().st_size)
    with pytest.raises(RecmillError, match=path.name):
        list(batches(shop, readers()))


def test_no_more_is_read_ahead_than_there_are_readers(embedded, built, monkeypatch):
    remote, begun = readers(1, 1), []
    start = remote._task.remote
    monkeypatch.setattr(remote._task, "remote", lambda *arguments: begun.append(1) or start(*arguments))
    seen = {(rows.position - 1) // 1503: len(begun) for rows in batches(built, remote)}
    assert seen == {0: 2, 1: 3, 2: 4, 3: 4}


@pytest.mark.parametrize(("reading", "enough"), [(0.5, 1), (2.5, 3), (5.5, 6), (30, 8)])
def test_their_number_follows_the_wait(reading, enough):
    """Simulated: a window takes `reading` to read, and 1 to train on."""
    spec, count, now, taken, under_way, counts = ReadersSpec(most=8), 8 if enough == 1 else 1, 0, None, [], []
    for _ in range(100):
        under_way += [now + reading] * (count - len(under_way))
        asked, now = now, max(now, under_way.pop(0))
        if taken:
            count = next_count(count, (now - asked) / (now - taken), sum(end <= now for end in under_way), spec)
        under_way += [now + reading] * (count - len(under_way))
        taken, now = now, now + 1
        counts.append(count)
    assert enough - 1 <= np.median(counts[50:]) <= min(8, enough + 2)


def test_a_job_trains_the_same_model_with_them(shop, on_servers):
    settings = ["train.epochs=2", "train.split={type: last_event, by: user}"]
    on_servers(shop, *settings, "name=local")
    assert on_servers(shop, *settings, "train.readers={least: 2}")["usage"]["readers_max"] >= 2
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "local"))
