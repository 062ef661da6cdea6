"""On days of many row groups, each rank reads its share, and any number of ranks trains the same model."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist

import recmill
from features.store.store import Store
from tests.support.checkpoints import (
    PLAIN_SGD,
    assert_same_tensors,
    before_step,
    checkpoint_records,
    interrupted_before_step,
    read_checkpoint,
)
from tests.support.distributed import fit_distributed
from tests.support.project import DAY1, DAY2, Project
from tests.support.simulated.listens import VARIANTS, write_listens
from tests.support.simulated.tastes import write_tastes
from tests.support.small_row_groups import DAY_ROWS, build_with_small_groups, use_small_windows, write_many_groups
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.jobs.user_loop import INTERLEAVED_POSITION
from trainer.loop.trainer import Trainer

GROUPS_PER_DAY = 131


@pytest.fixture
def many_groups(build_once, tmp_path, monkeypatch):
    use_small_windows(monkeypatch)
    return Project.from_folder(build_once("many_groups", write_many_groups)).copy_to(tmp_path)


def row_ids(batches):
    return [sorted(batch.row_ids[batch.weights > 0].tolist()) for batch in batches]


def joined(batches_by_rank):
    """The row ids of each global batch."""
    return [sorted(np.concatenate(step)) for step in zip(*map(row_ids, batches_by_rank), strict=True)]


def read_as_ranks(project, rank_count, **settings):
    return [
        list(recmill.read(project.path, rank=rank, world_size=rank_count, **settings)) for rank in range(rank_count)
    ]


def count_groups_read(patch, note):
    real_read = Store.read_row_group

    def read_row_group(store, day, file, group, columns):
        note(day)
        return real_read(store, day, file, group, columns)

    patch.setattr(Store, "read_row_group", read_row_group)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("rank_count", "most_over_share"),
    # Of 24 ranks, some read 6 groups of the four full windows, and every rank reads one of the last window's three.
    [(3, 1.25), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(8, 1.25), (24, 1.29), (32, 1.25)])],
)
def test_a_rank_reads_its_share_of_the_one_rank_batches(many_groups, monkeypatch, rank_count, most_over_share, shuffle):
    settings = {"end": DAY1, "shuffle": shuffle, "features": ["n"]}
    one_rank = row_ids(recmill.read(many_groups.path, **settings))
    assert list(map(len, one_rank)) == [200] * 13 + [11]
    assert sorted(np.concatenate(one_rank)) == sorted(many_groups.stored_columns()["__row_id"][:DAY_ROWS])

    reads, batches_by_rank = [], []
    count_groups_read(monkeypatch, reads.append)
    for rank in range(rank_count):
        reads.clear()
        batches_by_rank.append(list(recmill.read(many_groups.path, rank=rank, world_size=rank_count, **settings)))
        assert 0 < len(reads) <= most_over_share * GROUPS_PER_DAY / rank_count
    assert joined(batches_by_rank) == one_rank
    assert all(len({len(batch.labels) for batch in step}) == 1 for step in zip(*batches_by_rank, strict=True))


def test_a_rows_features_stay_together_and_each_group_keeps_its_order(many_groups):
    stored = many_groups.stored_columns()
    place_of_id = {row_id: place for place, row_id in enumerate(stored["__row_id"])}
    places = []
    for batch in recmill.read(many_groups.path, DAY1, DAY1, rank=1, world_size=2):
        batch_places = [place_of_id[row_id] for row_id in batch.row_ids[batch.weights > 0].tolist()]
        seen = [bag.tolist() for bag in batch.sparse_features["seen"].to_dense()][: len(batch_places)]
        assert seen == [stored["seen"][place] for place in batch_places]
        assert batch.labels.tolist()[: len(batch_places)] == [stored["click"][place] for place in batch_places]
        places += batch_places
    assert sorted(places, key=lambda place: place // 20) == sorted(places) != places


@pytest.mark.parametrize("settings", [{}, {"epochs": 2}, {"batch_cost": 700}], ids=str)
def test_reading_resumes_on_another_number_of_ranks(many_groups, settings):
    batches = list(recmill.read(many_groups.path, **settings))
    for count in (3, 14, 17):
        rest = read_as_ranks(many_groups, 2, position=batches[count - 1].position, **settings)
        assert joined(rest) == row_ids(batches[count:])


def test_batch_cost_holds_for_interleaved_batches(many_groups):
    id_counts = [
        len(batch.sparse_features.values()) for batch in recmill.read(many_groups.path, end=DAY1, batch_cost=500)
    ]
    assert max(id_counts) <= 500 < min(id_counts[:-1]) + 6  # a row has up to six ids


def test_a_position_of_the_first_release_skips_and_repeats_nothing(many_groups):
    """That release read each day in stored order, and its position was the count of rows so far."""
    stored_ids = many_groups.stored_columns()["__row_id"]
    batches = list(recmill.read(many_groups.path, position=1000))
    assert sorted(np.concatenate(row_ids(batches))) == sorted(stored_ids[1000:])
    assert [batch.position > INTERLEAVED_POSITION for batch in batches] == [str(batch.day) == DAY2 for batch in batches]
    assert row_ids(islice(recmill.read(many_groups.path, position=batches[1].position), 9)) == row_ids(batches[2:11])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank_count", "settings"),
    [
        (3, ["train.holdout=20%", "train.negative_rate=0.6"]),
        (2, ["train.epochs=2", "train.batch_cost=700", "train.pipelined=true"]),
        (2, ["train.batch_size=2200", "train.holdout=0d", "train.sparse_optimizer={type: adagrad, lr: 0.001}"]),
    ],
    ids=["filtered", "epochs by cost", "large batches"],
)
def test_any_number_of_ranks_trains_the_same_model(many_groups, rank_count, settings):
    one = many_groups.fit(*PLAIN_SGD, *settings, "name=one")
    several = fit_distributed(many_groups, *PLAIN_SGD, *settings, nproc=rank_count, set_up=use_small_windows)
    assert_same_tensors(read_checkpoint(many_groups), read_checkpoint(many_groups, "one"), 1e-5)
    assert (several["trained_rows"], several["eval_rows"]) == (one["trained_rows"], one["eval_rows"])
    assert several["metrics"] == pytest.approx(one["metrics"], abs=1e-4)


@pytest.mark.slow
def test_training_ranks_read_their_share_to_train_and_to_evaluate(many_groups):
    log = many_groups.folder / "reads"

    def set_up(patch):
        def note(day):
            with log.open("a") as file:
                file.write(f"{day} on rank {dist.get_rank()}\n")

        use_small_windows(patch)
        count_groups_read(patch, note)

    fit_distributed(many_groups, nproc=3, set_up=set_up)
    reads = Counter(log.read_text().splitlines())
    assert len(reads) == 6 and max(reads.values()) <= 1.25 * GROUPS_PER_DAY / 3


@pytest.mark.slow
def test_a_job_that_stops_in_mid_day_resumes_on_another_number_of_ranks(many_groups, monkeypatch):
    settings = [*PLAIN_SGD, "train.holdout=0d", "train.epochs=2"]
    many_groups.fit(*settings, "name=one")

    def stop_on_last_rank(patch):
        trainers, real_run = [], Trainer.run
        patch.setattr(Trainer, "run", lambda trainer: trainers.append(trainer) or real_run(trainer))
        before_step(patch, 31, lambda: dist.get_rank() == 1 and trainers[0]._note_sigterm())
        use_small_windows(patch)

    with pytest.raises(recmill.RecmillError, match="SIGTERM"):
        fit_distributed(many_groups, *settings, nproc=2, set_up=stop_on_last_rank)
    assert checkpoint_records(many_groups)[-1]["progress"]["epoch"] == 1
    fit_distributed(many_groups, *settings, nproc=3, set_up=use_small_windows)
    assert_same_tensors(read_checkpoint(many_groups), read_checkpoint(many_groups, "one"), 1e-5)


def test_a_checkpoint_of_format_3_finishes_its_day_in_stored_order(many_groups, monkeypatch):
    many_groups.fit("name=whole", "train.read_shards=1")
    with interrupted_before_step(monkeypatch, 6):
        many_groups.fit("train.read_shards=1", "train.checkpoint.every_steps=4")
    (path,) = many_groups.folder.glob("store/checkpoints/test/_checkpoint-*.json")
    record = json.loads(path.read_text()) | {"format_version": 3}
    del record["checksum"], record["progress"]["order"]["shards"]
    path.write_text(json.dumps(record))
    assert Checkpoint.model_validate(record).progress.position == 800

    many_groups.fit()
    assert_same_tensors(read_checkpoint(many_groups), read_checkpoint(many_groups, "whole"))
    many_groups.fit("name=interleaved")
    with pytest.raises(AssertionError):
        assert_same_tensors(read_checkpoint(many_groups), read_checkpoint(many_groups, "interleaved"), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_project", "settings"),
    [
        (write_tastes, ["model.type=dssm"]),
        (write_listens, [*VARIANTS["ultra"], "model.layer_dropout=0", "train.read_shards=4"]),
    ],
    ids=["two towers", "timeline ranker"],
)
def test_families_that_need_the_global_batch_gather_it(tmp_path, monkeypatch, write_project, settings):
    project = build_with_small_groups(write_project(tmp_path))
    settings = [*settings, *PLAIN_SGD, "train.batch_size=300"]
    use_small_windows(monkeypatch)
    one = project.fit(*settings, "name=one", end=DAY2)
    two = fit_distributed(project, *settings, end=DAY2, nproc=2, set_up=use_small_windows)
    assert_same_tensors(read_checkpoint(project), read_checkpoint(project, "one"), 1e-5)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-3)
