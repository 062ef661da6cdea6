"""`recmill.read`, which gives batches to a user's own training loop."""

import gc
import threading
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
import torchrec
from torchrec.datasets.utils import Batch

import recmill
from spark_jobs.feature_job import build_pass
from tests.support.project import DAY1, DAY2, DAY3, DAY4, Project, nth_day
from trainer.data import read_plan


@pytest.fixture(scope="module")
def uneven_days(tmp_path_factory):
    """A built project whose first day has row groups of 100, 100 and 10 rows. Three days of 23 rows follow."""
    project = Project(tmp_path_factory.mktemp("uneven"))
    for day, row_count in enumerate((210, 23, 23, 23)):
        serials = np.arange(row_count) + 1000 * day
        project.write_events(
            nth_day(day),
            n=serials,
            user=serials % 1000 % 7 + 4 * day,
            tags=[list(map(str, range(n % 4))) for n in serials],
        )
    features = {
        "n": {"type": "raw"},
        "user": {"type": "id", "zch": {"size": 12}},
        "tags": {"type": "id", "num_buckets": 4},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build_pass, "PartitionWriter", partial(build_pass.PartitionWriter, row_group_rows=100))
        project.configure(features=features, train={"batch_size": 10}).fg()
    assert project.manifest(DAY1).files[0].row_groups == [100, 100, 10]
    return project


def flatten(lists):
    return [item for items in lists for item in items]


def row_serials(batches):
    """Returns the feature `n`, which is unique to a row, for each batch's rows that are not padding."""
    return [batch.dense_features[batch.weights > 0, 0].int().tolist() for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize("settings", [{}, {"shuffle": True, "epochs": 2}, {"batch_cost": 17}], ids=str)
def test_ranks_take_equal_steps_and_together_have_the_one_rank_batches(uneven_days, ranks, settings):
    one_rank_batches = row_serials(recmill.read(uneven_days.path, **settings))
    batches_by_rank = [
        list(recmill.read(uneven_days.path, rank=rank, world_size=ranks, **settings)) for rank in range(ranks)
    ]
    assert [flatten(row_serials(step)) for step in zip(*batches_by_rank, strict=True)] == one_rank_batches
    assert all(
        len({(len(batch.labels), batch.sparse_features.stride()) for batch in step}) == 1
        for step in zip(*batches_by_rank, strict=True)
    )
    assert sorted(flatten(one_rank_batches)) == sorted(uneven_days.stored_columns()["n"] * settings.get("epochs", 1))


def test_in_date_order_batches_hold_the_partitions_values_and_never_span_days(uneven_days):
    batches = list(recmill.read(uneven_days.path, DAY2, DAY4))
    rows = uneven_days.stored_columns()
    assert [(str(batch.day), len(batch.labels)) for batch in batches] == [
        (d, n) for d in (DAY2, DAY3, DAY4) for n in (10, 10, 3)
    ]
    assert [tags.tolist() for batch in batches for tags in batch.sparse_features["tags"].to_dense()] == rows["tags"][
        210:
    ]
    for name, values in (
        ("user", lambda b: b.sparse_features["user"].values()),
        ("click", lambda b: b.labels),
        ("__row_id", lambda b: b.row_ids),
    ):
        assert torch.cat(list(map(values, batches))).tolist() == rows[name][210:]
    before, after = (uneven_days.zch_row_keys(day, "user") for day in (DAY2, DAY3))
    assert batches[3].new_rows["user"].tolist() == np.flatnonzero((before != after) & (after >= 0)).tolist()
    assert [bool(batch.new_rows) for batch in batches] == [False] * 3 + [True, False, False] * 2
    assert next(recmill.read(uneven_days.path, DAY2, DAY4, position=23)).new_rows.keys() == {"user"}


def test_shuffling_follows_the_seed_and_keeps_within_its_window(uneven_days, monkeypatch):
    monkeypatch.setattr(read_plan, "SHUFFLE_ROWS", 120)
    first, again, other = (
        flatten(row_serials(recmill.read(uneven_days.path, epochs=2, seed=seed))) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[:279] != first[279:]
    days = [n // 1000 for n in flatten(row_serials(recmill.read(uneven_days.path, shuffle_days=2)))]
    assert [day // 2 for day in days] == sorted(day // 2 for day in days)
    assert days != sorted(days)


@pytest.mark.parametrize("settings", [{}, {"epochs": 2, "batch_cost": 17}], ids=str)
def test_reading_resumes_from_any_position(uneven_days, settings, monkeypatch):
    monkeypatch.setattr(read_plan, "SHUFFLE_ROWS", 120)
    batches = list(recmill.read(uneven_days.path, **settings))
    for batches_read in range(1, len(batches) + 1, 4):
        rest = recmill.read(uneven_days.path, position=batches[batches_read - 1].position, **settings)
        assert row_serials(rest) == row_serials(batches[batches_read:])


def test_the_batches_train_a_plain_torchrec_module_on_chosen_features(uneven_days):
    batches = recmill.read(uneven_days.path, features=["tags"], batch_cost=6)
    assert (batches.tables, batches.dense) == ({"tags": (4, ["tags"])}, {})
    bags = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(4, 8, "tags", feature_names=["tags"])])
    batch = next(batches).to(torch.device("cpu"))
    assert isinstance(batch, Batch)
    assert (bags(batch.sparse_features).values().shape, len(batch.sparse_features.values())) == ((5, 8), 6)
    batches.close()


def test_repeated_reading_leaks_no_memory_and_no_threads(uneven_days):
    gc.collect()
    memory = pa.total_allocated_bytes()
    threads = threading.active_count()
    for _ in range(20):
        list(islice(recmill.read(uneven_days.path), 3))
        assert threading.active_count() <= threads
    gc.collect()
    assert pa.total_allocated_bytes() <= memory


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batchsize": 1}, 'Did you mean "batch_size"'),
        ({"batch_size": 0}, "batch_size: should be greater than 0"),
        ({"features": ["tag"]}, 'Did you mean "tags"'),
        ({"rank": 2, "world_size": 2}, "Give a rank from 0"),
        ({"world_size": 2}, "Give a rank from 0"),
        ({"start": "2030-01-01"}, "no rows for 2030-01-01"),
    ],
)
def test_mistakes_are_reported_on_opening(uneven_days, arguments, message):
    with pytest.raises(recmill.RecmillError, match=message):
        recmill.read(uneven_days.path, **arguments)


def test_dense_features_do_not_count_towards_batch_cost(uneven_days):
    assert len(next(recmill.read(uneven_days.path, features=["n"], batch_cost=1)).labels) == 10
