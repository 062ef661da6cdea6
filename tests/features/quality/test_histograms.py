"""The population stability index (PSI) of two histograms, against the PSI of the values themselves."""

import numpy as np
import pytest

from features.quality import histograms


def exact_psi(current, baseline):
    edges = np.quantile(np.concatenate([current, baseline]), np.arange(1, 10) / 10)
    current_shares, baseline_shares = (
        np.bincount(np.searchsorted(edges, values), minlength=10) / len(values) for values in (current, baseline)
    )
    return ((current_shares - baseline_shares) * np.log(current_shares / baseline_shares)).sum()


def histogram_psi(current, baseline):
    return histograms.stability_index(
        *(histograms.merge_rare_bins(histograms.number_histogram(values)) for values in (current, baseline)),
        ordered=True,
    )


@pytest.mark.parametrize("scale", [1e-6, 1, -1e6])
@pytest.mark.parametrize("shift", [0, 0.3, 1])
def test_histograms_give_the_index_that_the_values_give(scale, shift):
    rng = np.random.default_rng(0)
    current, baseline = (scale * rng.normal(mean, size=50_000) for mean in (shift, 0))
    assert histogram_psi(current, baseline) == pytest.approx(exact_psi(current, baseline), rel=0.1, abs=0.002)


def test_small_samples_and_constants_show_no_drift_by_chance():
    rng = np.random.default_rng(0)
    drifts = [
        histograms.stability_index(
            *(histograms.id_histogram(rng.integers(999, size=n)) for n in (200, 900)), ordered=False
        )
        for _ in range(50)
    ]
    assert np.mean(drifts) < 0.04
    assert histogram_psi(np.ones(5), np.ones(500)) == 0
    assert histogram_psi(np.ones(500), np.zeros(500)) > 5
    assert histograms.stability_index({1: 5}, {}, ordered=False) is None
