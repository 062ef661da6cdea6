import itertools
import math
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recmill import RecmillError, transform
from tests.support.project import hash_key

ZCH = {"type": "id", "zch": {"size": 8}}


def computed(feature, values):
    return transform({"x": feature}, {"x": values}).column(0).to_pylist()


@pytest.mark.parametrize(
    "column",
    [
        *(pa.array([7, None], kind) for kind in ("int8", "int32", "int64", "uint64", "float32", "float64")),
        pa.array([7.0, math.nan]),
        pa.array(["7", ""]),
        pa.array(["7", None], pa.large_string()),
        pa.array(["7", None]).dictionary_encode(),
        pa.array([b"7", None]),
        pa.array([Decimal("7.00"), None]),
        pa.chunked_array([["7"], [None]], pa.string()),
    ],
    ids=lambda column: str(column.type),
)
def test_an_id_has_one_key_whatever_its_type(column):
    assert computed(ZCH, column) == [hash_key("7"), None]


def test_ids_stay_exact():
    assert computed(ZCH, pa.array([2**53 + 1, None, 2**64 - 1], pa.uint64())) == [
        hash_key(2**53 + 1),
        None,
        hash_key(2**64 - 1),
    ]
    assert computed(ZCH, ["007", "7", " 7", "NA", "null"]) == list(map(hash_key, ["007", "7", " 7", "NA", "null"]))
    assert computed(ZCH, [1e15, -0.0]) == [hash_key(10**15), hash_key(0)]
    assert computed(ZCH, [date(2025, 3, 1)]) == [hash_key("2025-03-01")]
    assert computed({"type": "id", "hash_bucket_size": 10}, ["a", None]) == [hash_key("a") % 10, None]


def test_rows_may_come_in_any_usual_form():
    expected = [hash_key(2**53 + 1), None]
    forms = [
        pd.DataFrame({"x": pd.array([2**53 + 1, None], "Int64")}),
        [{"x": 2**53 + 1}, {}],
        {" X": [2**53 + 1, None]},
    ]
    assert [transform({"x": ZCH}, rows)["x__key"].to_pylist() for rows in forms] == [expected] * 3


def test_several_values():
    expected = [[hash_key("a"), hash_key("b")], [], [], [hash_key("c")]]
    assert computed(ZCH | {"separator": "|"}, ["a|b", "", None, "|c|"]) == expected
    assert computed(ZCH, ["a\x1db", "", None, "c"]) == expected
    assert computed(ZCH, [["a", "b"], [], None, [None, "c"]]) == expected
    assert computed(ZCH | {"separator": "|"}, [7, None]) == [[hash_key(7)], []]
    assert computed(ZCH | {"default": "none"}, [["a"], [], None]) == [
        [hash_key("a")],
        [hash_key("none")],
        [hash_key("none")],
    ]


def test_indices_and_vocabularies():
    assert computed({"type": "id", "num_buckets": 9, "default": 8}, ["3", None, "0"]) == [3, 8, 0]
    assert computed({"type": "id", "vocab_list": ["a", 5], "default": "?"}, ["5", "a", "z", None]) == [3, 2, 1, 0]
    assert computed({"type": "id", "vocab_dict": {"a": 6, "b": 6}}, ["a", "b", "z", None]) == [6, 6, 1, None]


def test_numbers():
    texts = ["2.5", " -1e2 ", "", None, "NaN", "n/a", "true", "+3"]
    assert computed({"type": "raw", "default": 9}, texts) == [2.5, -100, 9, 9, 9, 9, 1, 3]
    assert computed({"type": "raw"}, [1.5, None, math.nan]) == [1.5, 0, 0]
    vector = {"type": "raw", "value_dim": 2, "separator": ",", "default": [8, 9]}
    assert computed(vector, ["1,2", "", None, "3,"]) == [[1, 2], [8, 9], [8, 9], [3, 9]]
    assert computed({"type": "raw", "boundaries": [1, 5], "default": None}, [0.5, 1, 5, None]) == [0, 1, 2, None]
    assert computed({"type": "raw", "boundaries": [1, 5]}, [[0, 7], []]) == [[0, 2], [0]]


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
    assert computed(feature, [100, 0, -1, None]) == pytest.approx([*expected, 77])


@given(st.lists(st.tuples(*[st.lists(st.text("a_:1é", min_size=1, max_size=3), max_size=3)] * 3), max_size=6))
def test_a_combo_is_the_product_of_its_inputs(rows):
    table = {name: pa.array([row[n] for row in rows], pa.list_(pa.string())) for n, name in enumerate("abc")}
    found = transform({"x": {"type": "combo", "input": list("abc"), "zch": {"size": 8}}}, table)["x__key"].to_pylist()
    assert found == [
        [hash_key("".join(f"{len(part.encode())}:{part}" for part in parts)) for parts in itertools.product(*row)]
        for row in rows
    ]


def test_a_combo_of_plain_columns():
    table = {"a": ["x_y", "x", None], "b": ["z", "y_z", "z"]}
    first, second, missing = transform({"x": ZCH | {"type": "combo", "input": ["a", "b"]}}, table)[0].to_pylist()
    assert first != second
    assert missing is None
    words = {"type": "combo", "input": ["a", "b"], "vocab_list": ["x_y_z"]}
    assert transform({"x": words}, table)["x"].to_pylist() == [2, 2, None]


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        (ZCH, [1.0, 1.7], r'column x: 1 of 2 values are floats .* "1.7", row 2'),
        (ZCH, [2.0**53], "not exact whole numbers"),
        (ZCH, pa.array([2.0**24], pa.float32()), "not exact whole numbers"),
        (ZCH, [Decimal("1.5")], "not whole numbers"),
        (ZCH, [[[1]]], "cannot be read as ids"),
        ({"type": "id", "num_buckets": 5}, [4, 5, -1], "2 of 3 values are not whole numbers from 0 to 4"),
        ({"type": "raw"}, ["1", "1;5", "x"], r'2 of 3 values are not numbers \(first: "1;5", row 2\)'),
        ({"type": "raw"}, [math.inf], "are infinite"),
        ({"type": "raw"}, [1e300], "too large for float32"),
        ({"type": "raw"}, [[1, 2]], "more than one number"),
        ({"type": "raw", "value_dim": 3}, [[1, 2]], "do not hold 3 numbers"),
        (ZCH | {"type": "combo", "input": ["x"] * 3}, [list(range(50))], "more than 100,000 combinations"),
        (ZCH | {"input": "xx"}, [1], 'no column "xx", which features.x needs. Did you mean "x"'),
    ],
)
def test_bad_values_are_refused(feature, values, message):
    with pytest.raises(RecmillError, match=message):
        computed(feature, values)
