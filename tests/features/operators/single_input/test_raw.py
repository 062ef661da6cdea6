"""`raw`: how numbers are read."""

import pytest

from tests.features.operators.computing import compute_feature


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["2,5", "1,234", "-1.234,5", "0,123", "1 234,5", "7"], [2.5, 1.234, -1234.5, 0.123, 1234.5, 7]),
        (["1,234.5", "1,234,567", "1.234"], [1234.5, 1234567, 1.234]),
    ],
)
def test_a_columns_decimal_mark_is_told_from_its_thousands_separator(texts, expected):
    assert compute_feature({"type": "raw"}, x=texts) == pytest.approx(expected)
