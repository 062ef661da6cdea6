from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as sk

from trainer.config.pipeline import MetricColumns
from trainer.config.tasks import Tasks
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.metrics import group_rows, pairwise
from trainer.metrics.binary import BinaryMetrics, probabilities
from trainer.metrics.registry import ScoredRows


def scored(rows, shift=0, digits=7, scale=1):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=rows) + shift).round(digits)
    labels = (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.float32)
    return labels, (shift + (logits - shift) * scale).astype(np.float32)


def measured(labels, logits, **options):
    metrics = BinaryMetrics(**options)
    for start in range(0, len(labels), 7001):
        metrics.add(ScoredRows(labels[start : start + 7001], logits[start : start + 7001]))
    return metrics


def by_scikit_learn(labels, logits):
    labels, chances = labels.astype(int), 1 / (1 + np.exp(-logits.astype(float)))
    return {
        "auc": sk.roc_auc_score(labels, logits),
        "pr_auc": sk.average_precision_score(labels, logits),
        "logloss": sk.log_loss(labels, chances),
        "ne": sk.log_loss(labels, chances) / sk.log_loss(labels, np.full(len(labels), labels.mean())),
        "calibration": chances.sum() / labels.sum(),
        "mae": sk.mean_absolute_error(labels, chances),
        "mse": sk.mean_squared_error(labels, chances),
        "accuracy": sk.accuracy_score(labels, chances > 0.5),
    }


@pytest.mark.parametrize(("shift", "digits"), [(0, 6), (-6.7, 6), (0, 0)], ids=["even", "0.2% positives", "ties"])
def test_metrics_equal_scikit_learns(shift, digits):
    labels, logits = scored(100_000, shift, digits)
    assert measured(labels, logits).result() == pytest.approx(by_scikit_learn(labels, logits), abs=1e-9)
    np.testing.assert_allclose(probabilities(logits), 1 / (1 + np.exp(-logits.astype(float))))


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (-6.7, 1), (-10, 1), (6, 1), (-6.7, 0.02), (0, 1e-6)])
def test_with_far_fewer_bins_than_rows_the_auc_is_still_within_1e_4(shift, scale):
    labels, logits = scored(400_000, shift, scale=scale)
    metrics = measured(labels, logits, max_bins=2**14)
    assert metrics.result()["auc"] == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-4)
    assert len(metrics.bins) <= 2**14 < len(np.unique(logits))


def test_one_class_has_no_auc_and_extreme_logits_stay_finite():
    found = measured(np.ones(2), np.array([-1000.0, 1000.0])).result()
    assert found == {"logloss": 500, "mae": 0.5, "mse": 0.5, "accuracy": 0.5}


@pytest.mark.parametrize("cut", [0, 50, 15_000, 20_000])
def test_merged_bins_are_those_of_one_accumulator_whichever_side_has_dropped_more_bits(cut):
    labels, logits = scored(20_000)
    merged = measured(labels[:cut], logits[:cut], max_bins=512)
    merged.merge(measured(labels[cut:], logits[cut:], max_bins=512))
    assert merged.result() == pytest.approx(measured(labels, logits, max_bins=512).result(), abs=1e-12)
    assert len(merged.bins) <= 512


def agreement(targets, scores):
    found = [
        (1 + np.sign((a - b) * (s - t))) / 2
        for (a, s), (b, t) in combinations(zip(targets, scores, strict=True), 2)
        if a != b
    ]
    return np.mean(found) if found else None


@pytest.mark.parametrize("most_rows", [10**6, 300], ids=["in memory", "spilt"])
def test_tasks_groups_and_slices(monkeypatch, most_rows):
    monkeypatch.setattr(pairwise, "MAX_SAMPLED_ROWS", most_rows)
    monkeypatch.setattr(group_rows, "MAX_ROWS_IN_MEMORY", most_rows)
    (click, logits), rng = scored(700, digits=1), np.random.default_rng(1)
    users, tabs, watch = rng.integers(60, size=700), rng.integers(3, size=700), (logits + rng.normal(size=700)).round()
    rows = pa.table(
        {
            "click": click,
            "buy": 1 - click,
            "watch": watch,
            "user": pa.array(users, mask=users == 0),
            "tab": pa.array(tabs, mask=tabs == 2),
        }
    )
    report = TaskMetrics(Tasks.binary("click", "buy"), MetricColumns("user", "watch", {"tab": {"0": "home"}}))
    for own in (slice(start, start + 128) for start in range(0, 700, 128)):
        report.add(rows[own], {"click": logits[own], "buy": logits[own]})
    found, slices = (result := report.result().as_json())["metrics"], result["slices"]["tab"]

    groups = [users == user for user in range(1, 60)]
    mixed = [own for own in groups if len(set(click[own])) == 2]
    gauc = np.average([sk.roc_auc_score(click[own], logits[own]) for own in mixed], weights=np.sum(mixed, 1))
    varied = [own for own in groups if len(set(watch[own])) > 1]
    grouped = np.average([agreement(watch[own], logits[own]) for own in varied], weights=np.sum(varied, 1))
    assert [found[name] for name in ("gauc/click", "gauc/buy", "grouped_xauc/click")] == pytest.approx(
        [gauc, 1 - gauc, grouped]
    )
    assert found["xauc/click"] == pytest.approx(
        agreement(watch.tolist(), logits.tolist()), abs=1e-9 if most_rows > 700 else 0.04
    )
    for number, name in enumerate(("home", "1", "(missing)")):
        expected = {
            f"{metric}/click": own
            for metric, own in by_scikit_learn(click[tabs == number], logits[tabs == number]).items()
        }
        assert {key: slices[name][key] for key in [*expected, "rows"]} == pytest.approx(
            expected | {"rows": sum(tabs == number)}
        )
