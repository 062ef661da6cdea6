"""`recmill compare`: two models on the rows that neither has trained on."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import recmill
from features.columns.days import Days
from features.runtime.errors import RecmillError
from recmill.api import commands, compare
from recmill.cli.views.metrics import show_comparison
from tests.support.project import DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS, write_experiment


def shop_events(shop):
    return pq.read_table(shop.folder / f"events/{DAY4}/part.parquet").to_pylist()


@pytest.mark.slow
def test_two_models_are_compared_on_the_rows_that_neither_has_learnt(shop, capsys):
    shop.train(end=DAY3)
    trial = write_experiment(shop, train={"holdout": "6h"})
    commands.train(commands.load_pipeline(trial), Days())
    comparison = compare.compare_models(str(shop.path), f"{trial}@1", Days(), slices=["click"], group="user")
    events = [row for row in shop_events(shop) if row["ts"] % 86_400 >= 18 * 3600]
    assert (comparison["a"], comparison["b"], comparison["days"], comparison["rows"]) == (
        "models:/test/1",
        "models:/trial/1",
        [DAY4],
        len(events),
    )

    labels = np.array([row["clicked"] for row in events])
    tracking_uri = shop.load().tracking_uri
    scores_a, scores_b = (
        recmill.load_model(comparison[entry], tracking_uri).predict(events)["score"].to_numpy() for entry in "ab"
    )
    for name, metric in (("auc", roc_auc_score), ("logloss", log_loss)):
        entry = comparison["metrics"][name]
        assert [entry["a"], entry["b"]] == pytest.approx(
            [metric(labels, scores_a), metric(labels, scores_b)], abs=1e-3
        )  # rounding errors can break ties between scores
        assert entry["low"] < entry["difference"] < entry["high"]
    assert comparison["metrics"]["auc"]["high"] < 0  # the trial lacks the item feature, which clicks depend on
    clicks = comparison["slices"]["click"]["1"]
    assert (clicks["rows"], clicks["metrics"]["logloss"]["b"]) == (
        labels.sum(),
        pytest.approx(-np.log(scores_b[labels]).mean(), abs=1e-5),
    )
    show_comparison(comparison)
    assert f"{comparison['metrics']['auc']['low']:+.4f} to" in capsys.readouterr().out

    self_comparison = compare.compare_models("models:/test/1", "models:/test/1", Days(), shop.path)
    assert (
        self_comparison["rows"],
        self_comparison["metrics"]["auc"]["low"],
        self_comparison["metrics"]["auc"]["high"],
    ) == (2 * DAY_ROWS, 0, 0)
    with pytest.raises(RecmillError, match="are new to both"):
        compare.compare_models(str(shop.path), str(trial), Days.parse(DAY3))
