"""Which features are suspected of leaking the label, given each one's AUC alone."""

import pytest

from features.quality.leakage import suspected_leaks


@pytest.mark.parametrize(
    ("aucs", "suspects"),
    [
        ({"dwell": 0.92, "item": 0.62, "unjudged": None}, ["dwell"]),
        ({"copy": 1.0, "dwell": 0.92, "item": 0.62}, ["copy", "dwell"]),
        ({"copy": 0.98}, ["copy"]),
        ({"user": 0.92}, []),
        ({"user": 0.92, "user_rate": 0.8, "item": 0.55}, []),
        ({"user": 0.8, "item": 0.5}, []),
    ],
)
def test_a_feature_is_suspected_if_almost_perfect_or_strong_and_far_ahead(aucs, suspects):
    assert list(suspected_leaks(aucs)) == suspects
