"""The running metrics, in the command's result and in MLflow."""

import pytest
from mlflow import MlflowClient
from sklearn.metrics import log_loss, roc_auc_score

import recmill
from tests.support.project import DAY3
from tests.support.simulated.shop import DAY_ROWS


def test_each_batch_is_scored_before_training_and_mlflow_gets_the_metrics_and_the_lag(streaming_shop):
    events, tracking_uri = streaming_shop.events(DAY3), streaming_shop.load().tracking_uri
    labels = [event["clicked"] for event in events]
    daily_scores = recmill.load_model("models:/test/1", tracking_uri).predict(events)["score"].to_numpy()

    streaming_shop.send(events[:64])
    first_batch = streaming_shop.stream()
    assert first_batch["daily_metrics"]["logloss"] == pytest.approx(log_loss(labels[:64], daily_scores[:64]), rel=1e-5)
    assert first_batch["metrics"] == pytest.approx(first_batch["daily_metrics"], rel=1e-5)

    streaming_shop.send(events[64:])
    result = streaming_shop.stream()
    assert result["daily_metrics"]["auc"] == pytest.approx(roc_auc_score(labels, daily_scores), abs=1e-5)
    assert result["metrics"]["auc"] > result["daily_metrics"]["auc"]
    run = MlflowClient(tracking_uri).get_run(result["run_id"])
    logged = run.data.metrics
    assert run.info.status == "FINISHED"
    assert logged["auc"] == result["metrics"]["auc"]
    assert (logged["lag"], logged["trained_rows"], logged["held"]) == (0, DAY_ROWS, 0)
