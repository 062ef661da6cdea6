"""Training on a store whose tables change size, whose features begin late, or whose old days gc removes."""

import os

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import recmill
from features.config.feature_set import FeatureSet
from features.engine.feature_engine import row_of_missing_values
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, DAY4, Project, hash_key, nth_day
from tests.support.simulated import market
from tests.support.simulated.shop import DAY_ROWS
from trainer.data.read_plan import concatenate


def user_embeddings(project):
    """The user table of the newest checkpoint, by key."""
    table = load_file(max(project.folder.glob("store/checkpoints/test/0*")) / "table-user.safetensors")
    return {key: table["weight"][row] for row, key in enumerate(table["keys"].tolist()) if key >= 0}


def write_coupon_day(project, number):
    """Writes a day of the shop in which a new column, `coupon`, alone decides the click."""
    rng = np.random.default_rng(number)
    coupon = rng.integers(2, size=DAY_ROWS)
    columns = {"user": rng.integers(9, size=DAY_ROWS), "item": ["01"] * DAY_ROWS, "price": np.ones(DAY_ROWS)}
    project.write_events(
        nth_day(number), ts=np.full(DAY_ROWS, DAY1_START + number * 86_400), coupon=coupon, clicked=coupon, **columns
    )


def test_a_larger_table_keeps_what_was_learnt(shop):
    before = shop.fit()
    shop.fg("features.user.zch.size=512", rebuild=True)
    with pytest.raises(RecmillError, match="features.user.zch has changed"):
        shop.fit(restart=True)
    grown = shop.fit("features.user.zch.size=512", "train.holdout=23h")
    assert 0 < grown["trained_rows"] < DAY_ROWS / 10
    assert grown["metrics"]["auc"] > before["metrics"]["auc"] - 0.02


def test_vectors_survive_a_table_that_grows_without_a_rebuild(shop):
    shop.fit()
    before = user_embeddings(shop)
    shop.sections["features"] = shop.sections["features"] | {"user": {"type": "id", "zch": {"size": 500, "buckets": 3}}}
    write_coupon_day(shop, 4)
    write_coupon_day(shop, 5)
    shop.configure().fg()
    assert shop.fit()["trained_rows"] == 2 * DAY_ROWS  # of which one day has the smaller map
    after = user_embeddings(shop)
    inactive_keys = before.keys() & set(shop.zch_row_keys(DAY4, "user")) - set(shop.stored_columns(DAY4)["user__key"])
    assert len(inactive_keys) > 0
    assert all(torch.equal(before[key], after[key]) for key in inactive_keys)
    assert after.keys() == {key for key in shop.zch_row_keys(DAY4, "user") if key >= 0} | set(map(hash_key, range(9)))
    assert shop.fit(restart=True, end=DAY4)["metrics"]["auc"] > 0.8


def test_a_smaller_table_keeps_the_vectors_of_the_most_frequent_ids(project):
    for day in range(3):
        project.write_events(nth_day(day), user=[*range(20)] * 9 + [*range(100, 400)])
    project.configure(features={"user": {"type": "id", "zch": {"size": 512, "evict": "lfu"}}})
    project.fg(end=DAY2)
    project.fit()
    before = user_embeddings(project)
    smaller = ["features.user.zch.size=32", "train.sparse_optimizer.lr=1e-9"]
    project.fg(*smaller)
    project.fit(*smaller)
    after = user_embeddings(project)
    assert all(torch.allclose(before[key], after[key]) for key in map(hash_key, range(20)))


@pytest.mark.slow
def test_a_feature_with_since_leaves_the_model_alone_until_a_restart(shop, capsys):
    shop.train()
    commands.promote(shop.load())
    added = {"coupon": {"type": "id", "zch": {"size": 8}, "since": nth_day(4)}}
    shop.configure(features=shop.sections["features"] | added)
    write_coupon_day(shop, 4)
    write_coupon_day(shop, 5)
    shop.fg()
    assert shop.train()["metrics"]["auc"] < 0.6
    assert "this model does not use coupon" in capsys.readouterr().err
    for settings in ([], ["train.shuffle=true"]):
        result = shop.train(*settings, restart=True)
        assert (result["trained_rows"], result["metrics"]["auc"] > 0.95) == (5 * DAY_ROWS, True)
    assert commands.promote(shop.load())["promoted"]
    model = recmill.load_model("models:/test@champion", shop.load().tracking_uri)
    scores = model.predict([{"user": 1, "item": "01", "price": 1, "coupon": n} for n in (0, 1)])["score"].to_pylist()
    assert scores[0] < 0.5 < scores[1]


def test_before_it_begins_a_feature_of_any_type_reads_as_missing(tmp_path, monkeypatch):
    market.write_feature_files(Project(tmp_path))
    monkeypatch.chdir(tmp_path)
    history = {"seen": {"type": "history", "input": "item", "by": "user"}, "visits": {"type": "count", "by": "user"}}
    features = FeatureSet.parse({"features": market.STATELESS_FEATURES | history})
    row = row_of_missing_values(features, list(features.stored))
    real = recmill.transform(market.STATELESS_FEATURES, market.random_rows(0, 50))
    assert len(concatenate([row.select(real.column_names), real])) == 51
    filled = {name: value for name, value in row.to_pylist()[0].items() if value not in (None, [], 0)}
    assert filled == {"liking__key": [hash_key("none")], "liking__weight": [1], "price": -1}
    assert row["seen__key"].type == pa.list_(pa.int64())


@pytest.mark.slow
def test_gc_keeps_what_a_checkpoint_needs(shop, capsys):
    whole = shop.train("name=whole")
    shop.train(end=DAY2)
    shop.train(end=DAY3)
    shop.configure(retention={"days": 1, "checkpoints": 1})
    abandoned, in_progress = (shop.write(f"store/checkpoints/test/000003-{c * 12}/dense.safetensors", "") for c in "ab")
    os.utime(abandoned, (1, 1))
    result = shop.gc()
    assert (result["expired_days"], result["kept_for"]) == ([DAY1], {"test": [DAY2, DAY3], "whole": [DAY3]})
    assert sorted(path.name[:6] for path in in_progress.parents[1].iterdir()) == ["000002", "000003", "_check"]
    assert in_progress.exists()
    assert shop.train()["metrics"] == whole["metrics"]

    assert shop.gc()["expired_days"] == [DAY2]
    assert shop.train(restart=True)["trained_rows"] == DAY_ROWS
    assert f"gc has removed the rows of {DAY1}, {DAY2}" in capsys.readouterr().err
    status = shop.status()
    assert (status["checkpoints"]["test"]["trained_to"], status["version"], status["champion"]) == (DAY3, 4, None)


def test_days_whose_maps_are_gone_are_trained_under_the_next_map(shop):
    assert shop.gc("retention.map_days=1")["expired_maps"] == [DAY1, DAY2]
    result = shop.fit()
    assert result["trained_rows"] == 3 * DAY_ROWS
    assert result["metrics"]["auc"] > 0.8
    assert user_embeddings(shop).keys() < set(shop.zch_row_keys(DAY3, "user"))


def test_a_refit_resets_the_tables_that_it_changes_and_no_others(project):
    for day, words in ((DAY1, "aab"), (DAY2, "ccd"), (DAY3, "eee")):
        project.write_events(day, word=list(words * 20), user=[1, 2, 3] * 20)
    project.configure(features={"word": {"type": "id", "vocab": {"size": 2}}, "user": {"type": "id", "num_buckets": 4}})
    project.fg(end=DAY2)
    project.fit()
    project.fg(f"fit.start={DAY2}", f"fit.end={DAY2}", refit=True)
    project.fit("train.sparse_optimizer.lr=1e-12")

    def table(number, name):
        return load_file(next(project.folder.glob(f"store/checkpoints/test/00000{number}-*/table-{name}.safetensors")))

    assert table(2, "user")["weight"].allclose(table(1, "user")["weight"])
    assert (table(2, "word")["weight"][2] - table(1, "word")["weight"][2]).abs().max() > 0.04
