"""What the training loop learns, in which order it reads, and when it stops."""

import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.support.checkpoints import checkpoint_records, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS
from trainer.tracking.connection import connected


@pytest.mark.parametrize("settings", [["model.type=deepfm"], ["model.type=dlrm"], ["train.epochs=3"]], ids=str)
def test_a_planted_interaction_is_learnt(shop, settings):
    result = shop.train(*settings)
    epochs = 3 if "epochs" in settings[0] else 1
    assert (result["trained_rows"], result["eval_rows"], result["version"]) == (3 * DAY_ROWS * epochs, DAY_ROWS, 1)
    assert result["metrics"]["auc"] > 0.8
    scored = shop.holdout_scores(result).to_pydict()
    assert scored["__row_id"] == shop.stored_columns(DAY4)["__row_id"]
    expected = {
        "auc": roc_auc_score(scored["click"], scored["score"]),
        "logloss": log_loss(scored["click"], scored["score"]),
    }
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_day_by_day_ends_with_the_weights_of_one_run(shop):
    assert shop.manifest(DAY2).maps["user"].evicted > 0
    whole = shop.fit("name=whole")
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


@pytest.mark.slow
def test_shuffling_follows_the_seed(shop):
    first, again, other = (shop.fit("train.shuffle=true", f"train.seed={seed}", restart=True) for seed in (1, 1, 2))
    assert first["metrics"] == again["metrics"] != other["metrics"]


def test_a_label_that_is_not_binary_is_refused(project):
    project.write_events(DAY1, user=[1, 2], clicked=[1, 4])
    project.fg()
    with pytest.raises(RecmillError, match="must be 0 or 1.*holds 4"):
        project.fit("train.holdout=0d")


@pytest.mark.slow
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
    assert [record["steps"] for record in checkpoint_records(shop)] == [best.step]
    assert shop.fit(*settings, "name=short", f"train.epochs={len(curve) - 2}")["metrics"] == result["metrics"]
    assert shop.evaluate(*settings, checkpoint="best")["metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert commands.promote(shop.load(*settings))["auc"] == pytest.approx(result["metrics"]["auc"], abs=1e-5)
