"""A champion must clearly beat the trivial baseline, on enough rows."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss, mean_squared_error

from benchmarks.promotion_gate import SIMULATIONS, gate_eval_result, pass_rate
from trainer.config.sections.promote import PromoteSpec
from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.baselines import ConstantBaselines
from trainer.gate.rules import objections, weak_task_warnings

ROWS = 10_000
MISCALIBRATION = 2.7
"""A shift of the logits that leaves the AUC as it is, and more than doubles the log loss."""


def simulate_clicks(rate, rows=ROWS, seed=0):
    """Labels, and their true logits, which have an AUC of 0.76."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) < rate * rows
    return labels, logit(rate) + rng.normal(size=rows) + labels - 0.5


def objection_text(labels, logits, loss=None, **rules):
    """Returns the gate's objections to a first champion with these logits, joined. It is empty if the model passes."""
    task = Task(name="click", label="click", loss=Loss.parse(loss or {}))
    result = gate_eval_result([task], {"click": labels}, {"click": logits})
    return "; ".join(objections(PromoteSpec.parse(rules), result, None))


@pytest.mark.parametrize("name", SIMULATIONS)
def test_a_model_without_skill_hardly_ever_passes_and_a_good_one_nearly_always(name):
    simulation = SIMULATIONS[name]
    rows = 5_000 if name.startswith("1%") else 1_000  # the simulation with 1% positives needs more rows
    assert pass_rate(simulation, rows, skilled=False, trials=200) <= 0.01
    assert pass_rate(simulation, rows, skilled=True, trials=50) >= 0.95


def test_a_model_that_ranks_well_is_refused_if_a_constant_score_has_a_lower_log_loss():
    labels, logits = simulate_clicks(0.008)
    assert not objection_text(labels, logits)
    assert log_loss(labels, expit(logits + MISCALIBRATION)) > 2 * log_loss(labels, np.full(ROWS, 0.008))
    assert "does not beat a constant score: log loss" in objection_text(labels, logits + MISCALIBRATION)


@pytest.mark.parametrize("loss", [{"type": "focal"}, {"type": "focal", "alpha": 0.9}, {"label_smoothing": 0.3}])
def test_a_loss_that_is_uncalibrated_by_design_is_compared_with_its_own_best_constant(loss):
    labels, true_logits = simulate_clicks(0.02, 2_000)
    probabilities = expit(true_logits)[:, None]
    grid = np.linspace(0.005, 0.995, 199)
    if loss.get("type") == "focal":
        alpha = loss.get("alpha", 0.5)
        loss_if_positive = -alpha * (1 - grid) ** 2 * np.log(grid)
        loss_if_negative = -(1 - alpha) * grid**2 * np.log1p(-grid)
    else:
        smoothing = loss["label_smoothing"]
        loss_if_positive, loss_if_negative = (
            -target * np.log(grid) - (1 - target) * np.log1p(-grid) for target in (1 - smoothing / 2, smoothing / 2)
        )
    # For each row, the prediction that minimizes its expected loss.
    best_logits = logit(grid[(probabilities * loss_if_positive + (1 - probabilities) * loss_if_negative).argmin(1)])
    assert "constant" in objection_text(labels, best_logits)  # by plain log loss
    assert not objection_text(labels, best_logits, loss)
    assert "constant" in objection_text(labels, best_logits + 1, loss)


def test_the_losses_agree_with_sklearn_under_weights_missing_labels_and_batches():
    rng = np.random.default_rng(0)
    tasks = [
        Task(name="click", label="click", loss=Loss(type="jrc", session="user")),
        Task(name="stars", label="stars", loss=Loss(type="softmax_cross_entropy", classes=3), sample_weight="trust"),
        Task(name="watch", label="watch", loss=Loss(type="l2"), space="click"),
    ]
    click = rng.integers(2, size=500)
    stars = rng.integers(3, size=500)
    watch = rng.normal(1000, 2, 500)
    weight = rng.random(500)
    trust = rng.random(500)
    rows = pa.table({"click": 1.0 * click, "stars": 1.0 * stars, "watch": watch, "weight": weight, "trust": trust})
    logits = {"click": rng.normal(size=500), "stars": rng.normal(size=(500, 3)), "watch": rng.normal(1000, 1, 500)}
    baselines = ConstantBaselines(Tasks(tasks), "weight")
    for part in (slice(0, 7), slice(7, 500)):
        baselines.add(rows[part], {name: values[part] for name, values in logits.items()})

    def model_and_constant_log_loss(labels, probabilities, weights):
        constant = np.tile(np.bincount(labels, weights) / weights.sum(), (len(labels), 1))
        return [log_loss(labels, predictions, sample_weight=weights) for predictions in (probabilities, constant)]

    mean = np.full(500, np.average(watch, weights=weight * click))
    expected = {
        "click": model_and_constant_log_loss(click, expit(logits["click"]), weight),
        "stars": model_and_constant_log_loss(stars, softmax(logits["stars"], axis=1), weight * trust),
        "watch": [
            mean_squared_error(watch, predictions, sample_weight=weight * click)
            for predictions in (logits["watch"], mean)
        ],
    }
    results = baselines.result()
    for name, losses in expected.items():
        assert [results[name].loss, results[name].constant_loss] == pytest.approx(losses, rel=1e-5)
    assert results["watch"].rows == click.sum()


def test_rows_without_a_label_do_not_count_as_enough():
    labels, logits = simulate_clicks(0.5)
    is_unlabelled = np.arange(ROWS) % 200 != 0
    assert "it has 50 rows" in objection_text(np.where(is_unlabelled, np.nan, labels), logits)


@pytest.mark.parametrize(
    ("rate", "logit_shift", "logit_scale", "task_weight", "refused", "warned"),
    [
        (0.05, 0, 1, 1, False, False),
        (0.05, -3, 0, 1, False, True),  # no skill
        (0.05, 3, 1, 1, True, True),
        (0.05, 3, 1, 0, False, False),  # not trained
        (0.0005, 4, 1, 1, False, True),  # five positives
    ],
)
def test_a_secondary_task_blocks_only_if_it_has_enough_positives_and_is_far_worse_than_a_constant(
    rate, logit_shift, logit_scale, task_weight, refused, warned
):
    click, click_logits = simulate_clicks(0.3)
    buy, buy_logits = simulate_clicks(rate, seed=1)
    tasks = [Task(name="click", label="click"), Task(name="buy", label="buy", weight=task_weight)]
    logits = {"click": click_logits, "buy": logit_scale * buy_logits + logit_shift}
    result = gate_eval_result(tasks, {"click": click, "buy": buy}, logits)
    reasons = list(objections(PromoteSpec(), result, None))
    assert len(reasons) == (1 if refused else 0)
    assert all("task buy is far worse" in reason for reason in reasons)
    assert bool(weak_task_warnings(result)) == warned


@pytest.mark.parametrize(("rate", "refused"), [(0.001, False), (0.05, True)])
def test_an_auc_drop_is_refused_for_a_common_task_but_not_for_a_rare_one(rate, refused):
    click, click_logits = simulate_clicks(0.3)
    buy, buy_logits = simulate_clicks(rate, seed=1)
    champion, challenger = (
        gate_eval_result(
            Tasks.binary("click", "buy").all, {"click": click, "buy": buy}, {"click": click_logits, "buy": logits}
        )
        for logits in (buy_logits, buy_logits - 0.2 * buy)
    )
    assert champion.metrics["auc/buy"] - challenger.metrics["auc/buy"] > 0.02
    assert bool(objections(PromoteSpec(), challenger, champion)) == refused


@pytest.mark.parametrize("rules", [{"chance_margin": None}, {"min_auc": 0}])
def test_the_baseline_can_be_waived(rules):
    labels, logits = simulate_clicks(0.008)
    assert not objection_text(labels, logits + MISCALIBRATION, **rules)
