"""How often the promotion gate passes a first model, on simulated holdouts.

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

from trainer.config.pipeline import MetricColumns
from trainer.config.sections.promote import PromoteSpec
from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.baselines import ConstantBaselines, PopularityBaseline
from trainer.evaluation.result import DayScore, EvalResult
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.gate.rules import objections

Simulation = Callable[[np.random.Generator, int, bool], EvalResult]
"""From the number of rows, and whether the model has skill."""
SIZES = (100, 300, 1_000, 10_000)


def figures_for(tasks: list[Task], columns: dict[str, np.ndarray], logits: dict[str, np.ndarray]) -> EvalResult:
    """What the gate would measure on these rows."""
    rows, all_tasks = pa.table({name: values.astype(np.float32) for name, values in columns.items()}), Tasks(tasks)
    report, baselines = TaskMetrics(all_tasks, MetricColumns()), ConstantBaselines(all_tasks, None)
    report.add(rows, logits)
    baselines.add(rows, logits)
    labels = all_tasks.main.labels(rows)
    days = {date.min: DayScore(None, int((labels == 1).sum()), int((labels == 0).sum()))}
    return replace(report.result(), days=days, constants=baselines.result())


def _one_task(loss: Loss, labels: np.ndarray, logits: np.ndarray) -> EvalResult:
    return figures_for([Task(name="y", label="y", loss=loss)], {"y": labels}, {"y": logits})


def binary(rate: float, rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """The good model's AUC is 0.75."""
    labels, separation = rng.random(rows) < rate, 0.95
    signal = separation * (rng.normal(size=rows) + separation * (labels - 0.5))
    return _one_task(Loss(), labels, logit(rate) + (signal if skilled else rng.normal(0, 3 / rows**0.5, rows)))


def classes(rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """Of three, of which the good model names 54% rightly."""
    true_logits = rng.normal(0, 0.75, (rows, 3))
    labels = (softmax(true_logits, axis=1).cumsum(1)[:, :-1] < rng.random((rows, 1))).sum(1)
    logits = true_logits if skilled else rng.normal(0, 3 / rows**0.5, (rows, 3))
    return _one_task(Loss(type="softmax_cross_entropy", classes=3), labels, logits)


def number(skewed: bool, rng: np.random.Generator, rows: int, skilled: bool) -> EvalResult:
    """The good model explains a fifth of the variance. Skewed labels are exponential, as watch times are."""
    means = 2 * expit(rng.normal(0, 1.5, rows)) if skewed else 1 + rng.normal(0, 0.5, rows)
    labels = rng.exponential(means) if skewed else rng.normal(means)
    return _one_task(Loss(type="l2"), labels, means if skilled else rng.normal(1, 3 / rows**0.5, rows))


def retrieval(rng: np.random.Generator, queries: int, skilled: bool) -> EvalResult:
    """Each query wants one item. Popularity recalls 0.1, as does the model without skill; the good one recalls 0.2."""
    model, popular = (1.0 * (rng.random(queries) < recall) for recall in (0.2 if skilled else 0.1, 0.1))
    lead, recall = "recall_at_10", float(model.mean())
    return EvalResult(
        {lead: recall}, queries, main_metrics={"y": (lead, recall)}, popularity=PopularityBaseline.of(model, popular)
    )


SIMULATIONS: dict[str, Simulation] = {
    "25% positives, AUC 0.75": partial(binary, 0.25),
    "1% positives, AUC 0.75": partial(binary, 0.01),
    "Three classes, accuracy 0.54": classes,
    "A number, R² 0.2": partial(number, False),
    "A skewed number, R² 0.2": partial(number, True),
    "Retrieval, recall 0.2 against 0.1": retrieval,
}


def pass_rate(simulation: Simulation, rows: int, skilled: bool, trials: int) -> float:
    rng, rules = np.random.default_rng(0), PromoteSpec()
    return sum(not objections(rules, simulation(rng, rows, skilled), None) for _ in range(trials)) / trials


def main(trials: int = 1_000) -> None:
    """A good model gets a fifth of the trials, as its pass rate needs fewer digits."""
    print("| Task, and the good model |", " | ".join(f"{rows:,} rows" for rows in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, simulation in SIMULATIONS.items():
        rates = (
            (pass_rate(simulation, rows, False, trials), pass_rate(simulation, rows, True, trials // 5))
            for rows in SIZES
        )
        print(f"| {name} |", " | ".join(f"{unskilled:.1%}, {good:.0%}" for unskilled, good in rates), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
