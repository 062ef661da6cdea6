import json

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from features.runtime.errors import RecmillError
from tests.support.checkpoints import read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4, hash_key
from tests.support.simulated.shop import DAY_ROWS
from trainer.tracking.connection import connected


@pytest.mark.parametrize("settings", [["model.type=deepfm"], ["model.type=dlrm"], ["train.epochs=3"]], ids=str)
def test_a_planted_interaction_is_learnt(shop, settings):
    result = shop.train(*settings)
    epochs = 3 if "epochs" in settings[0] else 1
    assert (result["trained_rows"], result["eval_rows"], result["version"]) == (3 * DAY_ROWS * epochs, DAY_ROWS, 1)
    assert result["metrics"]["auc"] > 0.8
    scored = shop.holdout_scores(result).to_pydict()
    assert scored["__row_id"] == shop.rows(DAY4)["__row_id"]
    expected = {
        "auc": roc_auc_score(scored["click"], scored["score"]),
        "logloss": log_loss(scored["click"], scored["score"]),
    }
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_day_by_day_ends_with_the_weights_of_one_run(shop):
    assert shop.manifest(DAY2).maps["user"].evicted > 0
    whole = shop.train("name=whole")
    days = [shop.train(day=day) for day in (DAY2, DAY3, DAY4)]
    assert [(day["trained_rows"], day["version"]) for day in days] == [(DAY_ROWS, 1), (DAY_ROWS, 2), (DAY_ROWS, 3)]
    assert days[-1]["metrics"] == whole["metrics"]
    torch.testing.assert_close(read_checkpoint(shop), read_checkpoint(shop, "whole"), rtol=0, atol=0)
    assert shop.train() == days[-1] | {"trained_rows": 0, "days": []}
    # Each day is scored before it is trained on, which is when it was the holdout of the daily runs.
    assert [(day["day"], day["auc"]) for day in whole["days"]] == [
        (DAY2, days[0]["metrics"]["auc"]),
        (DAY3, days[1]["metrics"]["auc"]),
    ]


def test_shuffling_follows_the_seed(shop):
    first, again, other = (shop.train("train.shuffle=true", f"train.seed={seed}", restart=True) for seed in (1, 1, 2))
    assert first["metrics"] == again["metrics"] != other["metrics"]


def test_unknown_rows_learn_what_newcomers_are_like(project):
    rng = np.random.default_rng(0)
    for number, day in enumerate((DAY1, DAY2, DAY3)):
        new = rng.random(1500) < 0.3
        users = np.where(new, 100 + 1500 * number + np.arange(1500), rng.integers(20, size=1500))
        project.day(day, user=users, clicked=rng.random(1500) < np.where(new, 0.9, 0.2))
    project.configure(features={"user": {"type": "id", "zch": {"size": 4096}}}, train={"batch_size": 32}).fg()
    scores = project.holdout_scores(project.train("train.embedding_l2=0"))["score"].to_numpy()  # L2 shrinks scores
    assert np.ptp(scores[new]) < 1e-6
    assert scores[new][0] == pytest.approx(0.9, abs=0.06)


def test_an_id_that_only_the_holdout_has_is_unknown(project):
    project.day(DAY1, user=["a", "b", "a", "b", "late", "later"])
    project.fg()
    scores = project.holdout_scores(project.train("train.holdout=50%"))["score"].to_pylist()
    assert hash_key("late") in project.owners(DAY1, "user")
    assert scores[1] == pytest.approx(scores[2], abs=1e-7) != scores[0]


def test_a_larger_table_keeps_what_was_learnt(shop):
    before = shop.train()
    shop.fg("features.user.zch.size=512", rebuild=True)
    with pytest.raises(RecmillError, match="features.user.zch has changed"):
        shop.train(restart=True)
    grown = shop.train("features.user.zch.size=512", "train.holdout=23h")
    assert 0 < grown["trained_rows"] < DAY_ROWS / 10
    assert grown["metrics"]["auc"] > before["metrics"]["auc"] - 0.02


def test_a_day_that_arrives_late_is_trained_on_under_the_newest_map(shop):
    partition = shop.folder / f"store/features/dt={DAY2}"
    partition.rename(shop.folder / "aside")
    shop.train()
    keys = read_checkpoint(shop)["table-user/keys"]
    (shop.folder / "aside").rename(partition)
    assert shop.train()["trained_rows"] == DAY_ROWS
    assert read_checkpoint(shop)["table-user/keys"].equal(keys)


def test_a_changed_pipeline_is_refused_before_anything_is_written(shop):
    shop.train(end=DAY2)
    before = shop.snapshot()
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
    assert shop.snapshot() == before
    with connected(shop.load().tracking_uri) as client:
        runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert [run.info.status for run in runs] == ["FAILED", "FINISHED"]


def test_a_label_that_is_not_binary_is_refused(project):
    project.day(DAY1, user=[1, 2], clicked=[1, 4])
    project.fg()
    with pytest.raises(RecmillError, match="must be 0 or 1.*holds 4"):
        project.train("train.holdout=0d")


def test_a_failed_registration_is_made_up_without_training_again(shop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="Checkpoint 1 is saved.*gone"):
        patch.setattr("mlflow.pyfunc.save_model", lambda *_, **__: open("/gone/away"))  # noqa: SIM115
        shop.train()
    result = shop.train()
    assert (result["trained_rows"], result["version"]) == (0, 1)
    assert result["metrics"]["auc"] > 0.8


def test_the_run_holds_parameters_metrics_and_lineage(shop):
    result = shop.train()
    with connected(shop.load().tracking_uri) as client:
        run, curve = client.get_run(result["run_id"]), client.get_metric_history(result["run_id"], "train_loss")
        assert client.get_model_version("test", "1").run_id == result["run_id"]
    assert {
        "model.type": "deepfm",
        "train.batch_size": "64",
        "labels.click": "clicked",
    }.items() <= run.data.params.items()
    assert result["metrics"].items() <= run.data.metrics.items()
    assert len(curve) == 3 * 24
    inputs = {each.tags[0].value: each.dataset.name for each in run.inputs.dataset_inputs}
    assert inputs == {"training": f"test {DAY1}..{DAY3}", "evaluation": f"test {DAY4}..{DAY4}"}
    partitions = json.loads(next(shop.folder.glob("mlartifacts/**/partitions.json")).read_text())
    assert partitions["evaluation"][0]["content_fingerprint"] == shop.manifest(DAY4).content_fingerprint


def test_tables_that_cannot_fit_and_a_damaged_database_are_named(project):
    project.configure(features={"user": {"type": "id", "hash_bucket_size": 10}}, train={"holdout": "0d"})
    project.day(DAY1, user=[1, 2])
    project.fg()
    project.write("bad.db", "not a database, though long enough to look like one")
    with pytest.raises(RecmillError, match=r"MLflow's database .*bad.db: .*not a database"):
        project.train("tracking.uri=sqlite:///bad.db")
    project.fg(huge := f"features.user.hash_bucket_size={10**14}", rebuild=True)
    with pytest.raises(RecmillError, match="do not fit on .* that of user, with 100,000,000,000,000 rows"):
        project.train(huge)
