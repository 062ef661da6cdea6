"""Measures how often the promotion gate passes a first model, on simulated holdouts.

    python -m benchmarks.promotion_gate [TRIALS]

A model without skill has scores of the right mean, whose small spread is unrelated to the labels. That is the hardest
case for the gate, as any larger spread costs loss. A good model knows each row's true expectation.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit, softmax

from benchmarks.common.markdown import table_header, table_row
from trainer.config.pipeline import MetricColumns
from trainer.config.sections.promote import PromoteSpec
from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.baselines import ConstantBaselines, PopularityBaseline
from trainer.evaluation.result import DayScore, EvalResult
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.gate.rules import objections

Simulation = Callable[[np.random.Generator, int, bool], EvalResult]
"""Draws a holdout's result, given its number of rows and whether the model has skill."""
HOLDOUT_ROWS = (100, 300, 1_000, 10_000)


def gate_eval_result(tasks: list[Task], columns: dict[str, np.ndarray], logits: dict[str, np.ndarray]) -> EvalResult:
    """Returns what the gate would measure on rows with these label `columns`, given each task's `logits`."""
    rows = pa.table({name: values.astype(np.float32) for name, values in columns.items()})
    all_tasks = Tasks(tasks)
    metrics, baselines = TaskMetrics(all_tasks, MetricColumns()), ConstantBaselines(all_tasks, None)
    metrics.add(rows, logits)
    baselines.add(rows, logits)
    labels = all_tasks.main.labels(rows)
    days = {date.min: DayScore(None, int((labels == 1).sum()), int((labels == 0).sum()))}
    return replace(metrics.result(), days=days, constants=baselines.result())


def _one_task(loss: Loss, labels: np.ndarray, logits: np.ndarray) -> EvalResult:
    return gate_eval_result([Task(name="y", label="y", loss=loss)], {"y": labels}, {"y": logits})


def binary_holdout(positive_rate: float, rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """Simulates a binary task, on which the good model's AUC is 0.75."""
    labels, separation = rng.random(rows) < positive_rate, 0.95
    signal = separation * (rng.normal(size=rows) + separation * (labels - 0.5))
    return _one_task(Loss(), labels, logit(positive_rate) + (signal if skilled else rng.normal(0, 3 / rows**0.5, rows)))


def multiclass_holdout(rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """Simulates a task with three classes, on which the good model's accuracy is 54%."""
    true_logits = rng.normal(0, 0.75, (rows, 3))
    labels = (softmax(true_logits, axis=1).cumsum(1)[:, :-1] < rng.random((rows, 1))).sum(1)
    logits = true_logits if skilled else rng.normal(0, 3 / rows**0.5, (rows, 3))
    return _one_task(Loss(type="softmax_cross_entropy", classes=3), labels, logits)


def regression_holdout(skewed: bool, rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """Simulates a regression, in which the good model explains a fifth of the variance.

    `skewed` labels are exponential, as watch times are, and the others are normal.
    """
    means = 2 * expit(rng.normal(0, 1.5, rows)) if skewed else 1 + rng.normal(0, 0.5, rows)
    labels = rng.exponential(means) if skewed else rng.normal(means)
    return _one_task(Loss(type="l2"), labels, means if skilled else rng.normal(1, 3 / rows**0.5, rows))


def retrieval_holdout(rng: np.random.Generator, queries: int, skilled: bool) -> EvalResult:
    """Simulates queries with one relevant item each. The good model recalls 0.2, popularity and the other model 0.1."""
    model_recalls = (rng.random(queries) < (0.2 if skilled else 0.1)).astype(float)
    popular_recalls = (rng.random(queries) < 0.1).astype(float)
    metric, recall = "recall_at_10", float(model_recalls.mean())
    popularity = PopularityBaseline.of(model_recalls, popular_recalls)
    return EvalResult({metric: recall}, queries, main_metrics={"y": (metric, recall)}, popularity=popularity)


SIMULATIONS: dict[str, Simulation] = {
    "25% positives, AUC 0.75": partial(binary_holdout, 0.25),
    "1% positives, AUC 0.75": partial(binary_holdout, 0.01),
    "Three classes, accuracy 0.54": multiclass_holdout,
    "A number, R² 0.2": partial(regression_holdout, False),
    "A skewed number, R² 0.2": partial(regression_holdout, True),
    "Retrieval, recall 0.2 against 0.1": retrieval_holdout,
}


def pass_rate(simulation: Simulation, rows: int, skilled: bool, trials: int) -> float:
    """Returns the share of `trials` simulated holdouts on which the default rules pass a first model."""
    rng, rules = np.random.default_rng(0), PromoteSpec()
    return sum(not objections(rules, simulation(rng, rows, skilled), None) for _ in range(trials)) / trials


def main(trials: int = 1_000) -> None:
    """Prints the pass rates without and with skill. A good model gets a fifth of the trials: it needs fewer digits."""
    print(table_header("Task, and the good model", *(f"{rows:,} rows" for rows in HOLDOUT_ROWS)))
    for name, simulation in SIMULATIONS.items():
        cells = []
        for rows in HOLDOUT_ROWS:
            unskilled_rate = pass_rate(simulation, rows, skilled=False, trials=trials)
            skilled_rate = pass_rate(simulation, rows, skilled=True, trials=trials // 5)
            cells.append(f"{unskilled_rate:.1%}, {skilled_rate:.0%}")
        print(table_row(name, *cells), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
