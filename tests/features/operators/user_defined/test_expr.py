"""`expr` as a feature. tests/features/sql checks the expressions themselves."""

import pytest

from recmill import transform


@pytest.mark.parametrize(
    "text", ["abs(" * 99 + "a" + ")" * 99, "a" + " + 0" * 99, "coalesce(" * 98 + "a" + ", 1)" * 98]
)
def test_the_deepest_expressions_allowed_work(text):
    assert transform({"f": {"type": "expr", "expr": text}}, {"a": ["2"]})["f"].to_pylist() == [2]


@pytest.mark.parametrize(
    ("text", "forms", "expected"),
    [
        ("if(x is null, -1, x * 2)", [["NA", "2"], [None, 2], [float("nan"), 2]], [-1, 4]),
        ("x = 'home'", [["1", "2"], [1, 2], [float("nan")] * 2], [0, 0]),
        ("length(coalesce(x, 'none'))", [["", None], [float("nan")] * 2], [4, 4]),
        ("size(x) + if(x is null, 10, 0)", [[[0.5, 0.2], []], [{"a": 1, "b": 2}, {}], ["a\x1db", ""]], [2, 10]),
    ],
)
def test_an_expression_does_not_depend_on_how_its_column_is_stored(text, forms, expected):
    for form in forms:
        assert transform({"f": {"type": "expr", "expr": text}}, {"x": form})["f"].to_pylist() == expected
