"""How values of any type become keys, table rows and numbers."""

import math
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from recmill import RecmillError, transform
from tests.features.operators.computing import encode_column
from tests.support.project import hash_key

ZCH = {"type": "id", "zch": {"size": 8}}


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
    assert encode_column(ZCH, column) == [hash_key("7"), None]


def test_ids_stay_exact():
    assert encode_column(ZCH, pa.array([2**53 + 1, None, 2**64 - 1], pa.uint64())) == [
        hash_key(2**53 + 1),
        None,
        hash_key(2**64 - 1),
    ]
    assert encode_column(ZCH, ["007", "7", " 7", "NA", "null"]) == list(map(hash_key, ["007", "7", " 7", "NA", "null"]))
    assert encode_column(ZCH, [1e15, -0.0]) == [hash_key(10**15), hash_key(0)]
    assert encode_column(ZCH, [date(2025, 3, 1)]) == [hash_key("2025-03-01")]
    assert encode_column({"type": "id", "hash_bucket_size": 10}, ["a", None]) == [hash_key("a") % 10, None]


def test_rows_may_come_in_any_usual_form():
    expected = [hash_key(2**53 + 1), None]
    forms = [
        pd.DataFrame({"x": pd.array([2**53 + 1, None], "Int64")}),
        [{"x": 2**53 + 1}, {}],
        {" X": [2**53 + 1, None]},  # column names match whatever their case and surrounding spaces
    ]
    assert [transform({"x": ZCH}, rows)["x__key"].to_pylist() for rows in forms] == [expected] * 3


def test_a_row_may_have_several_ids_as_text_or_as_a_list():
    expected = [[hash_key("a"), hash_key("b")], [], [], [hash_key("c")]]
    assert encode_column(ZCH | {"separator": "|"}, ["a|b", "", None, "|c|"]) == expected
    assert encode_column(ZCH, ["a\x1db", "", None, "c"]) == expected  # \x1d is the default separator
    assert encode_column(ZCH, [["a", "b"], [], None, [None, "c"]]) == expected
    assert encode_column(ZCH | {"separator": "|"}, [7, None]) == [[hash_key(7)], []]
    assert encode_column(ZCH | {"default": "none"}, [["a"], [], None]) == [
        [hash_key("a")],
        [hash_key("none")],
        [hash_key("none")],
    ]


def test_whole_numbers_and_vocabulary_words_become_table_rows():
    assert encode_column({"type": "id", "num_buckets": 9, "default": 8}, ["3", None, "0"]) == [3, 8, 0]
    # Row 0 is the default's, row 1 is for unknown words, and the listed words start at row 2.
    assert encode_column({"type": "id", "vocab_list": ["a", 5], "default": "?"}, ["5", "a", "z", None]) == [3, 2, 1, 0]
    assert encode_column({"type": "id", "vocab_dict": {"a": 6, "b": 6}}, ["a", "b", "z", None]) == [6, 6, 1, None]


def test_missing_numbers_take_the_default_and_boundaries_make_buckets():
    texts = ["2.5", " -1e2 ", "", None, "NaN", "n/a", "true", "+3"]
    assert encode_column({"type": "raw", "default": 9}, texts) == [2.5, -100, 9, 9, 9, 9, 1, 3]
    assert encode_column({"type": "raw"}, [1.5, None, math.nan]) == [1.5, 0, 0]
    vector = {"type": "raw", "value_dim": 2, "separator": ",", "default": [8, 9]}
    assert encode_column(vector, ["1,2", "", None, "3,"]) == [[1, 2], [8, 9], [8, 9], [3, 9]]
    assert encode_column({"type": "raw", "boundaries": [1, 5], "default": None}, [0.5, 1, 5, None]) == [0, 1, 2, None]
    assert encode_column({"type": "raw", "boundaries": [1, 5]}, [[0, 7], []]) == [[0, 2], [0]]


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
        encode_column(feature, values)


def test_a_vocabulary_may_come_from_a_file(feature_files):
    # "jam" is the file's second word, so it has row 3. "oat" is not in the file.
    assert encode_column({"type": "id", "vocab_file": "words.txt"}, ["jam", "oat"]) == [3, 1]
