"""Splits, early stopping and `recmill eval`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from features.columns.days import Days
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.support.checkpoints import checkpoint_records
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS
from trainer.config.segments import ReadOrder, TrainingPhase
from trainer.data.holdout import divide_by_split
from trainer.data.rows import StoredRows
from trainer.tracking.connection import connected


def parts(project, *overrides):
    pipeline, manifests = project.load(*overrides), project.store.manifests()
    division = divide_by_split(manifests, Days(), pipeline.split, {})
    rows = StoredRows(project.store, manifests, pipeline.data, "click")
    return [
        {row for table in rows.tables(segments, ["__row_id"]) for row in table["__row_id"].to_pylist()}
        for segments in (division.train, TrainingPhase(division.train, [], ReadOrder()).validation, division.holdout)
    ]


def test_a_random_split_deals_every_row_once_by_its_seed(built):
    split = "train.split={type: random, test: 0.2, validation: 0.1}"
    found = parts(built, split)
    assert sorted(row for part in found for row in part) == sorted(built.rows()["__row_id"])
    assert [len(part) / 4 / DAY_ROWS for part in found] == pytest.approx([0.7, 0.1, 0.2], abs=0.015)
    assert found == parts(built, split, "train.seed=5") != parts(built, split, "train.split.seed=5")


def test_the_last_events_of_each_user_are_held_out(project):
    rng = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        project.day(
            day,
            user=[None, *rng.integers(60, size=79).tolist()],
            ts=[f"{day} 0{h}:00" for h in rng.integers(3, size=80)],
        )
    project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        train={"split": {"type": "last_event", "by": "user", "validation": True}},
    ).fg()
    rows = pd.DataFrame(project.rows() | {"user__key": list(map(str, project.rows()["user__key"]))}).sort_values(
        ["__time", "__row_id"]
    )
    events = [list(own) for user, own in rows.groupby("user__key")["__row_id"] if user != "None"]
    train, validation, test = parts(project)
    assert (test, validation) == (
        {own[-1] for own in events if len(own) > 1},
        {own[-2] for own in events if len(own) > 2},
    )
    result = project.train()
    assert (result["trained_rows"], set(project.holdout_scores(result)["__row_id"].to_pylist())) == (len(train), test)


def test_early_stopping_keeps_the_epoch_that_did_best(shop):
    settings = [
        "train.split={type: random, validation: 0.1}",
        "train.monitor=logloss",
        "train.embedding_l2=0",
        "train.batch_size=256",
    ]
    result = shop.train(*settings, "train.epochs=40", "train.patience=2")
    with connected(shop.load().tracking_uri) as client:
        curve = sorted(client.get_metric_history(result["run_id"], "validation_logloss"), key=lambda point: point.step)
    best = min(curve, key=lambda point: point.value)
    assert curve.index(best) == len(curve) - 3 < 30
    assert [each["steps"] for each in checkpoint_records(shop)] == [best.step]
    assert shop.train(*settings, "name=short", f"train.epochs={len(curve) - 2}")["metrics"] == result["metrics"]
    assert shop.evaluate(*settings, checkpoint="best")["metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert commands.promote(shop.load(*settings))["auc"] == pytest.approx(result["metrics"]["auc"], abs=1e-5)


def test_eval_scores_any_version_or_checkpoint_on_any_days(shop, capsys):
    first, second = shop.train(end=DAY2), shop.train()
    for how in ({}, {"checkpoint": "latest"}):
        found = shop.evaluate(**how)
        assert (found["days"], found["metrics"]) == ([DAY4], pytest.approx(second["metrics"], abs=1e-5))
    for how in ({"model": "models:/test/1"}, {"checkpoint": "1"}):
        assert shop.evaluate(**how, day=DAY2)["metrics"] == pytest.approx(first["metrics"], abs=1e-5)
    assert shop.evaluate("features.user.zch.size=999", checkpoint="1")["eval_rows"] == 3 * DAY_ROWS
    assert shop.evaluate(start=DAY3)["trained_days"] == [DAY3]
    assert f"has trained on rows of {DAY3}" in capsys.readouterr().err
    shop.fg("features.price.default=1", day=DAY4, rebuild=True)
    with pytest.raises(RecmillError, match="not built with the model's features.price"):
        shop.evaluate()


def test_two_users_that_share_a_row_are_two_groups(project):
    rng = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        user, x = np.arange(200) % 2, rng.random(200)
        project.day(
            day,
            user=user,
            x=x,
            tab=rng.choice(["home", "shop", "new"], 200),
            clicked=rng.random(200) < x / 2 + user / 2,
        )
    features = {"hashed": {"type": "id", "input": "user", "hash_bucket_size": 1}, "x": {"type": "raw"}}
    features["tab"] = {"type": "id", "vocab_list": ["home", "shop"]}
    project.configure(
        source={"path": "events/{dt}", "keep": "user"}, features=features, metrics={"group_by": "user", "slices": "tab"}
    ).fg()
    result = project.train()
    scored = project.holdout_scores(result).to_pandas()
    by_user = [roc_auc_score(scored["click"][user::2], scored["score"][user::2]) for user in (0, 1)]
    assert result["metrics"]["auc"] != result["metrics"]["gauc"] == pytest.approx(np.mean(by_user))
    assert list(result["slices"]["tab"]) == ["(unknown)", "home", "shop"]
    assert project.train()["slices"] == result["slices"]
    with pytest.raises(RecmillError, match="feature hashed does not give an exact id"):
        project.train("metrics.group_by=hashed")


def test_a_split_that_takes_over_from_a_holdout_never_holds_out_trained_rows(shop):
    held = shop.train("train.holdout=2h", end=DAY1)["eval_rows"]
    first, again = (shop.train("train.split={type: random, test: 0.5}", end=DAY1) for _ in range(2))
    assert first["trained_rows"] + first["eval_rows"] == held
    assert again["version"] == first["version"]
