"""Reads the metrics that a training run has logged to MLflow, which are more than its JSON result has."""

from trainer.config.pipeline import Pipeline
from trainer.tracking.connection import connected


def final_metrics(pipeline: Pipeline, run_id: str) -> dict[str, float]:
    """Returns the last value of each of the run's metrics."""
    with connected(pipeline.tracking_uri) as client:
        return dict(client.get_run(run_id).data.metrics)


def metric_history(pipeline: Pipeline, run_id: str, metric: str) -> list[float]:
    """Returns every value of one metric. A validation metric has one for each epoch."""
    with connected(pipeline.tracking_uri) as client:
        return [point.value for point in client.get_metric_history(run_id, metric)]
