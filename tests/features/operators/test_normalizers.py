"""Each normalizer on a few numbers."""

import math

import pytest

from tests.features.operators.computing import encode_column


@pytest.mark.parametrize(
    ("normalizer", "expected"),
    [
        ("log1p", [math.log(101), 0, -math.log(2)]),
        ({"method": "log10", "floor": -3}, [2, -3, -3]),
        ({"method": "zscore", "mean": 20, "std": 10}, [8, -2, -2.1]),
        ({"method": "minmax", "min": -1, "max": 1}, [50.5, 0.5, 0]),
    ],
)
def test_normalizers_leave_the_default_as_written(normalizer, expected):
    feature = {"type": "raw", "normalizer": normalizer, "default": 77}
    assert encode_column(feature, [100, 0, -1, None]) == pytest.approx([*expected, 77])
