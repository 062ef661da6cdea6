"""The gate's decisions, on made-up evaluation results."""

from dataclasses import replace
from datetime import date

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from features.runtime.errors import RecmillError
from trainer.config.sections.promote import PromoteSpec
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.result import DayScore, EvalResult
from trainer.gate.rules import changed_score, objections, why_broken


def eval_result(auc, rows=100_000, phone=None, tv=None, **other_metrics):
    """Returns a made-up result. `phone` and `tv` are the AUCs of a large and a small slice, by default `auc`."""
    slices = {"device": {"phone": {"rows": 9000, "auc": phone or auc}, "tv": {"rows": 20, "auc": tv or auc}}}
    metrics = {"logloss": 0.5, "calibration": 1.0} | other_metrics | ({} if auc is None else {"auc": auc})
    return EvalResult(metrics, rows, slices, {date.min: DayScore(auc, rows // 2, rows - rows // 2)})


@pytest.mark.parametrize(
    ("rules", "challenger", "champion", "objection"),
    [
        ({}, eval_result(0.7), None, None),
        ({}, eval_result(0.49), None, "min_auc"),
        ({}, eval_result(None), None, "both labels"),
        ({}, eval_result(0.697), eval_result(0.7), None),
        ({}, eval_result(0.69), eval_result(0.7), "max_auc_drop"),
        ({"chance_margin": None}, eval_result(0.45), eval_result(0.4), "min_auc"),
        ({}, eval_result(0.51), eval_result(0.505), "even the champion is near chance"),
        ({}, eval_result(0.7), eval_result(0.505), None),
        ({"chance_margin": None}, eval_result(0.51), eval_result(0.505), None),
        ({}, eval_result(None, 0), None, "min_rows"),
        ({"min_rows": 0}, eval_result(None, 0), None, None),
        ({"min_rows": 500}, eval_result(0.7, 499), None, "499 rows"),
        ({"calibration": [0.9, 1.1]}, eval_result(0.7, calibration=1.2), None, "calibration 1.200"),
        ({"calibration": [0.9, 1.1]}, eval_result(0.7, calibration=0.9), None, None),
        ({"rules": [{"min_gain": 0.01}]}, eval_result(0.705), eval_result(0.7), "gains under 0.01"),
        ({"rules": [{"min_gain": 0.01}]}, eval_result(0.72), eval_result(0.7), None),
        (
            {"rules": [{"metric": "logloss", "max_loss": 0.01}]},
            eval_result(0.7, logloss=0.52),
            eval_result(0.7),
            "logloss is",
        ),
        ({"rules": [{"metric": "logloss", "min_gain": 0.01}]}, eval_result(0.7, logloss=0.48), eval_result(0.7), None),
        ({"rules": [{"metric": "gauc", "max_loss": 0}]}, eval_result(0.7), eval_result(0.7), "give no gauc"),
        (
            {"rules": [{"slice": "device", "max_loss": 0.01}]},
            eval_result(0.7, phone=0.6),
            eval_result(0.7),
            "device is phone",
        ),
        ({"rules": [{"slice": "device", "max_loss": 0.01}]}, eval_result(0.7, tv=0.6), eval_result(0.7), None),
        (
            {"rules": [{"slice": "device", "value": "tv", "max_loss": 0}]},
            eval_result(0.7, tv=0.6),
            eval_result(0.7),
            "is tv",
        ),
        (
            {"rules": [{"slice": "device", "value": "car", "max_loss": 0}]},
            eval_result(0.7),
            eval_result(0.7),
            "give no auc",
        ),
    ],
)
def test_each_rule_raises_its_objection_and_no_other(rules, challenger, champion, objection):
    reasons = objections(PromoteSpec.parse(rules), challenger, champion, 0.75)
    assert [objection in reason for reason in reasons] == ([True] if objection else [])


@pytest.mark.parametrize("rule", [{}, {"min_gain": 0, "max_loss": 0}, {"value": "x", "min_gain": 0}, {"metric": "f1"}])
def test_an_ambiguous_rule_is_refused(rule):
    with pytest.raises(RecmillError, match="rules.0"):
        PromoteSpec.parse({"rules": [rule]})


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "least_caught"), [(30, 0), (1000, 198), (20_000, 200)])
def test_shuffled_days_are_caught_and_sound_ones_are_not(rows, least_caught):
    rng = np.random.default_rng(0)
    caught = {"sound": 0, "shuffled": 0}
    for _ in range(200):
        labels = np.arange(rows) % 4 == 0
        scores = rng.normal(size=rows) + 0.95 * labels  # an AUC of 0.75
        for kind, day_labels in (("sound", labels), ("shuffled", rng.permutation(labels))):
            day = DayScore(roc_auc_score(day_labels, scores), labels.sum(), (~labels).sum())
            caught[kind] += bool(why_broken(PromoteSpec(), 0.75, day))
    assert caught["sound"] <= (rows < 100) and caught["shuffled"] >= least_caught


def multi_task_result(**main_metrics):
    """Returns the result of a model of clicks and further tasks, each given as `task=(metric, value)`."""
    main_metrics = {"click": ("auc", 0.7)} | main_metrics
    task_metrics = (
        {f"{metric}/{task}": value for task, (metric, value) in main_metrics.items()} if len(main_metrics) > 1 else {}
    )
    return replace(eval_result(0.7, **task_metrics), main_metrics=main_metrics)


@pytest.mark.parametrize(
    ("rules", "challenger", "champion", "objection"),
    [
        ([], {"buy": ("auc", 0.798)}, {"buy": ("auc", 0.8)}, None),
        ([], {"buy": ("auc", 0.79)}, {"buy": ("auc", 0.8)}, "AUC of buy 0.7900 against the champion's 0.8000"),
        ([], {"watch": ("mse", 2.01)}, {"watch": ("mse", 2)}, None),
        ([], {"watch": ("mse", 2.03)}, {"watch": ("mse", 2)}, "max_loss_rise"),
        ([{"metric": "auc/buy", "max_loss": 0.02}], {"buy": ("auc", 0.79)}, {"buy": ("auc", 0.8)}, None),
        ([{"metric": "auc/buy", "max_loss": 0.02}], {"buy": ("auc", 0.77)}, {"buy": ("auc", 0.8)}, "rules.0"),
        ([{"metric": "auc/buy", "min_gain": 0.02}], {"buy": ("auc", 0.6)}, {}, None),
        ([{"metric": "auc/click", "min_gain": 0.02}], {"buy": ("auc", 0.6)}, {}, "gains under 0.02"),
    ],
)
def test_every_task_that_challenger_and_champion_share_is_judged(rules, challenger, champion, objection):
    reasons = objections(
        PromoteSpec.parse({"rules": rules}), multi_task_result(**challenger), multi_task_result(**champion)
    )
    assert [objection in reason for reason in reasons] == [True] * bool(objection)


def test_a_challenger_may_add_scores_but_neither_drop_nor_change_one():
    one = Tasks.binary("click").score_descriptions
    two = Tasks.binary("click", "buy").score_descriptions
    narrowed = Tasks(
        [Task(name="click", label="click"), Task(name="buy", label="buy", space="click")]
    ).score_descriptions
    assert changed_score(two, one) is changed_score(two, two) is None
    assert changed_score(one, two) == "it lacks the champion's score_click"
    assert changed_score(Tasks.binary("buy", "click").score_descriptions, two).startswith("its score is of buy, and")
    assert changed_score(narrowed, two).startswith("its score_buy is of buy given click, and the champion's of buy")
