"""Features that read each other, and sets of features that are refused."""

import pytest

from recmill import RecmillError, transform

ID = {"type": "id", "hash_bucket_size": 9}


GROUPED = {"type": "raw", "sequence": {"group": "g"}}


def test_a_name_means_a_feature_unless_that_reads_the_column_of_its_name():
    features = {
        "price": {"type": "raw", "normalizer": {"method": "minmax", "min": 0, "max": 10}, "default": 1},
        "band": {"type": "raw", "input": "price", "boundaries": [4], "stub_type": True},
        "crossed": {"type": "combo", "input": ["band", "land"], "vocab_list": ["0_de", "1_de"]},
        "of_column": {"type": "expr", "expr": "price * 2"},
        "of_feature": {"type": "expr", "expr": "`feature:price` * 2"},
        "stays": {"type": "raw", "sequence": {}, "stub_type": True},
        "total": {"type": "combine", "input": "feature:stays"},
    }
    stored = transform(features, {"price": [5, None], "land": ["de", "de"], "stays": ["1;2", ""]}).to_pydict()
    assert stored == {"price": [0.5, 1], "crossed": [3, 2], "of_column": [10, 0], "of_feature": [1, 2], "total": [3, 0]}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": {"type": "expr", "expr": "b"}, "b": {"type": "expr", "expr": "a"}}, "in a cycle"),
        ({"a": ID | {"input": "feature:bb"}, "b": ID}, 'no feature "bb". Did you mean "b"'),
        ({"a": ID, "b": {"type": "id", "num_buckets": 9, "embedding_name": "a"}}, "shares a table with a"),
        ({"a": {"type": "expr", "expr": "md5(a)"}}, r"MD5\(a\).* not in the part of Spark SQL"),
        ({"a": {"type": "expr", "expr": "(" * 100 + "a" + ")" * 100}}, "nested at most 100"),
        ({"a": {"type": "expr", "expr": "(" * 5000 + "a" + ")" * 5000}}, "nested at most 100"),
        ({"a": {"type": "raw", "quantiles": 4}}, "must be fitted"),
        ({"f": {"type": "count", "by": "a"}}, "earlier events"),
        ({"f": {"type": "count", "by": "a"}, "g": {"type": "sum", "input": "f", "by": "a"}}, "cannot read another"),
        ({"a": {"type": "id", "vocab_file": "absent.txt"}}, "cannot read absent.txt"),
        ({"a": GROUPED, "b": GROUPED}, r"feature b: 1 of 2 sequences differ in length from a \(first: row 2\)"),
        ({"f": {"type": "expr", "expr": "a + b", "sequence": {}}}, "column b: 1 of 2 sequences differ"),
        ({"c": {"type": "raw", "sequence": {}}}, r'column c: 1 of 2 values are not numbers \(first: "x", row 2\)'),
        ({"f": {"type": "lookup", "input": ["object", "a"]}}, "are JSON as text"),
        (
            {"a": {"type": "id", "stub_type": True}, "f": {"type": "history", "input": "a", "by": "b"}},
            "give exactly one of",
        ),
        ({"long": ID | {"separator": "|"}}, "more than 100,000 values"),
        ({"unclear": {"type": "raw"}}, r'"1,234", row 1\). Set the decimal separator'),
        ({"mixed": {"type": "raw"}}, r'"1.234", row 2\). Set the decimal separator'),
    ],
)
def test_a_mistake_in_the_features_or_their_rows_is_named(features, message):
    rows = {"a": ["1;2", "1"], "b": ["1;2", "1;2"], "c": ["1;2", "3;x"], "long": ["a|" * 100_001, ""]}
    with pytest.raises(RecmillError, match=message):
        transform(features, rows | {"object": ['{"a": 1}', ""], "unclear": ["1,234", "5"], "mixed": ["2,5", "1.234"]})
