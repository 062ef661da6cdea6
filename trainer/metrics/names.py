"""Looks up a metric's properties by its name, such as `auc`, `auc/<task>` or `recall_at_10`."""

from trainer.metrics.registry import MetricInput, registered_metrics
from trainer.metrics.top_k import is_top_k


def without_task(name: str) -> str:
    """Returns `auc` for both `auc` and `auc/click`."""
    return name.partition("/")[0]


def is_metric(name: str) -> bool:
    """Whether an evaluation may report a figure of this name. A run logs others too, such as its speed."""
    return without_task(name) in registered_metrics() or is_top_k(name.removeprefix("popular_"))


def comparable_metrics() -> list[str]:
    """Returns the rankers' metrics by which one model can be called better than another."""
    return [name for name, metric in registered_metrics().items() if metric.reports[name] != "neither"]


def higher_is_better(name: str) -> bool:
    """Whether a larger value of the metric is an improvement."""
    metric = registered_metrics().get(without_task(name))
    return metric.reports[without_task(name)] == "higher" if metric else is_top_k(name)


def inputs_needed(name: str) -> tuple[MetricInput, ...]:
    """Returns what a metric needs of the rows beside their labels and scores."""
    metric = registered_metrics().get(without_task(name))
    return metric.needs if metric else ()
