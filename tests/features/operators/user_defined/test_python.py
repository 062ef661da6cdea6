"""`python` with a class that takes a share off a price."""

import pytest

from recmill import RecmillError
from tests.features.operators.computing import compute_feature
from tests.support.simulated.market import STATELESS_FEATURES


def test_the_users_class_gets_its_options_and_inputs(feature_files):
    assert compute_feature(STATELESS_FEATURES["cheaper"], price=["3", None]) == [1.5, 0]


def test_an_exception_in_the_users_class_is_reported_with_its_name(feature_files):
    source = "class Discount:\n    def __init__(self, share): pass\n    def __call__(self, x): return 1 / 0"
    feature_files.write("operators.py", source)
    with pytest.raises(RecmillError, match="operators.py:Discount failed: ZeroDivisionError"):
        compute_feature(STATELESS_FEATURES["cheaper"], price=[1])
