"""The confidence interval of the difference between two models' metrics."""

import numpy as np
import pytest
from scipy.stats import norm

from trainer.evaluation.paired_difference import auc_measure, difference, mean_measure


@pytest.mark.parametrize("metric", ["auc", "mean"])
def test_the_interval_covers_the_true_difference_95_times_in_100_though_a_users_rows_are_correlated(metric):
    rng = np.random.default_rng(0)
    user_count = 150
    rows_per_user = 8
    skills = np.array([1, 1.3])  # how far each of the two models scores positives above negatives

    def simulate_interval():
        users = np.repeat(rng.integers(2**62, size=user_count), rows_per_user)
        labels = np.repeat(rng.random(user_count) < 0.5, rows_per_user)
        measures = []
        for skill in skills:
            user_noise = np.repeat(rng.normal(size=user_count), rows_per_user)
            scores = labels * skill + user_noise + rng.normal(size=len(users)) / 3
            measures.append(auc_measure(labels, scores) if metric == "auc" else mean_measure(scores))
        return difference(*measures, users)

    noise_variance = 1 + 1 / 9
    true_aucs = norm.cdf(skills / np.sqrt(2 * noise_variance))
    true_difference = 0.15 if metric == "mean" else true_aucs[1] - true_aucs[0]
    intervals = [simulate_interval() for _ in range(200)]
    assert 0.9 <= np.mean([interval["low"] <= true_difference <= interval["high"] for interval in intervals]) <= 0.99
