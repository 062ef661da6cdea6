"""Which rows a job trains on, and which changes to the pipeline it refuses."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import checkpoint_records, read_checkpoint
from tests.support.project import DAY1, DAY1_START, DAY2, DAY4, nth_day
from tests.support.simulated.shop import DAY_ROWS, write_day
from trainer.tracking.connection import connected


def add_late_rows(project, day, count=100):
    project.write(f"events/{day}/late.parquet", pq.read_table(project.folder / f"events/{day}/part.parquet")[:count])


def test_a_day_that_arrives_late_is_trained_on_under_the_newest_map(shop):
    partition = shop.folder / f"store/features/dt={DAY2}"
    partition.rename(shop.folder / "aside")
    shop.fit()
    keys = read_checkpoint(shop)["table-user/keys"]
    (shop.folder / "aside").rename(partition)
    assert shop.fit()["trained_rows"] == DAY_ROWS
    assert read_checkpoint(shop)["table-user/keys"].equal(keys)


def test_a_changed_pipeline_is_refused_before_anything_is_written(shop):
    shop.train(end=DAY2)
    before = shop.store_snapshot()
    for override, message in [
        ("model.embedding_dim=8", r"(?s)checkpoint 1 was trained: model.embedding_dim.*--restart"),
        ("train.sparse_optimizer.type=sgd", "train.sparse_optimizer"),
        ("features.tags.hash_bucket_size=17", r"(?s)was built: features.tags.*--rebuild"),
        ("labels.click=not clicked", "was built: labels.click"),
        ("source.where=price > 0", "was built: source.where"),
        ("labels.other=clicked", "set model.label to one of click, other"),
        ("train.dense_optimizer.lr=1e30", "diverged"),
    ]:
        with pytest.raises(RecmillError, match=message):
            shop.train(override)
    assert shop.store_snapshot() == before
    with connected(shop.load().tracking_uri) as client:
        runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert [run.info.status for run in runs] == ["FAILED", "FINISHED"]


def test_a_job_for_a_gap_day_returns_the_last_result(shop):
    gap = nth_day(4)
    first = shop.train(day=DAY4)
    assert shop.train(f"source.gaps={gap}", day=gap) == first | {"trained_rows": 0, "days": []}


def test_a_late_day_before_the_first_is_trained_on_unless_training_had_a_start_date(shop):
    shop.fit()
    shop.fit("name=recent", start=DAY1)
    write_day(shop, -1, np.random.default_rng(0))
    shop.fg()
    assert (shop.fit()["trained_rows"], shop.fit("name=recent")["trained_rows"]) == (DAY_ROWS, 0)


def test_late_rows_do_not_restart_a_fine_tuned_model(shop, capsys):
    shop.fit("name=origin", end=DAY2)
    shop.fit(init_from="origin")
    add_late_rows(shop, DAY2)
    shop.fg()
    assert shop.fit()["trained_rows"] == 0 and len(checkpoint_records(shop)) == 1
    assert "To train on the new rows, add --restart or --init-from" in capsys.readouterr().err


def test_a_stray_day_far_in_the_future_is_not_the_holdout(shop):
    shop.write_events(nth_day(400), ts=[DAY1_START + 400 * 86_400], user=[1], item=["01"], price=[1.0])
    shop.fg(day=nth_day(400))
    result = shop.fit()
    assert (result["trained_rows"], result["eval_rows"]) == (3 * DAY_ROWS, DAY_ROWS)
