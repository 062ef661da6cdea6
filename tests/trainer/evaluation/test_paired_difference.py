"""The confidence interval of the difference between two models' metrics."""

import numpy as np
import pytest
from scipy.stats import norm

from trainer.evaluation.paired_difference import auc_measure, difference, mean_measure


@pytest.mark.parametrize("metric", ["auc", "mean"])
def test_the_interval_covers_the_true_difference_95_times_in_100_though_a_users_rows_are_alike(metric):
    rng = np.random.default_rng(0)

    def trial(users):
        user = np.repeat(rng.integers(2**62, size=users), 8)
        labels = np.repeat(rng.random(users) < 0.5, 8)
        a, b = (
            labels * skill + np.repeat(rng.normal(size=users), 8) + rng.normal(size=len(user)) / 3 for skill in (1, 1.3)
        )
        measures = (auc_measure(labels, entry) if metric == "auc" else mean_measure(entry) for entry in (a, b))
        return difference(*measures, user)

    truth = 0.15 if metric == "mean" else float(np.diff(norm.cdf(np.array([1, 1.3]) / np.sqrt(2 * (1 + 1 / 9))))[0])
    assert 0.9 <= np.mean([entry["low"] <= truth <= entry["high"] for entry in map(trial, [150] * 200)]) <= 0.99
