"""Each type against a few lines of plain Python."""

import json
import os
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recmill import RecmillError, transform
from tests.support.project import Project, hash_key
from tests.support.simulated.market import STATELESS, WORDS, random_rows, write_feature_files

TERMS = st.lists(st.sampled_from("abcd"), max_size=5)
MAPS = st.dictionaries(st.sampled_from("abcd"), st.integers(-9, 9), max_size=4)
TEXTS = pa.list_(pa.string())


def computed(feature, column="f", **columns):
    return transform({"f": {"input": list(columns)} | feature}, columns)[column].to_pylist()


def map_forms(maps):
    """As text, a list, an Arrow map, and the record that JSON makes of it."""
    entries = [[f"{k}:{v}" for k, v in each.items()] for each in maps]
    as_map = pa.array([list(each.items()) for each in maps], pa.map_(pa.string(), pa.int64()))
    return [["\x1d".join(each) for each in entries], pa.array(entries, TEXTS), as_map, pa.array(maps)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_feature_files(project := Project(tmp_path))
    return project


@given(st.lists(st.tuples(MAPS, TERMS), min_size=1, max_size=6), st.sampled_from([sum, min, max]))
def test_lookup(rows, combiner):
    maps, keys = [row[0] for row in rows], pa.array([row[1] for row in rows], TEXTS)
    hits = [[table[k] for k in wanted if k in table] for table, wanted in rows]
    for form in map_forms(maps):
        assert computed({"type": "lookup", "combiner": combiner.__name__, "default": 99}, m=form, k=keys) == [
            combiner(found) if found else 99 for found in hits
        ]
        assert computed({"type": "lookup", "zch": {"size": 8}}, "f__key", m=form, k=keys) == [
            list(map(hash_key, h)) for h in hits
        ]


@given(st.lists(st.tuples(MAPS, MAPS), min_size=1, max_size=6))
def test_kv_dot_and_weights(rows):
    left, right = map_forms([row[0] for row in rows]), map_forms([row[1] for row in rows])
    for a, b in zip(left, reversed(right), strict=True):
        assert computed({"type": "kv_dot"}, a=a, b=b) == [sum(v * y.get(k, 0) for k, v in x.items()) for x, y in rows]
        stored = transform({"a": {"type": "id", "weighted": True, "vocab_list": list("abcd")}}, {"a": a}).to_pylist()
        assert [dict(zip(r["a"], r["a__weight"], strict=True)) for r in stored] == [
            {"abcd".index(k) + 2: v for k, v in x.items()} for x, _ in rows
        ]


@given(st.lists(st.tuples(TERMS, TERMS), min_size=1, max_size=8))
def test_overlap(rows):
    def in_order(query, title):
        rest = iter(title)
        return all(term in rest for term in query)

    oracles = {
        "query_common_ratio": lambda q, t: sum(term in t for term in q) / len(q),
        "title_common_ratio": lambda q, t: sum(term in q for term in t) / len(t),
        "is_contain": in_order,
        "is_equal": lambda q, t: q == t,
        "index_of": lambda q, t: "".join(t).find("".join(q)),
    }
    query, title = (pa.array(column, TEXTS) for column in zip(*rows, strict=True))
    for method, oracle in oracles.items():
        expected = [float(oracle(q, t)) if q and t else -7 for q, t in rows]
        assert computed({"type": "overlap", "method": method, "default": -7}, q=query, t=title) == pytest.approx(
            expected
        )


def test_match_mask_and_combine():
    nested = {"shoe": {"acme": 3, "zed": 8}, "hat": {"acme": 5}}
    as_maps = pa.array(
        [[(p, list(s.items())) for p, s in nested.items()]] * 4, pa.map_(pa.string(), pa.map_(pa.string(), pa.int8()))
    )
    for form in (["shoe^acme:3,zed:8|hat^acme:5"] * 4, as_maps, [nested] * 4):
        assert computed({"type": "match"}, m=form, p=["shoe", "hat", "hat", None], s=["zed", "acme", "zed", "zed"]) == [
            8,
            5,
            0,
            0,
        ]
    assert computed({"type": "bool_mask", "num_buckets": 9}, x=[[1, None, 3], [4], None], m=[[1, 1, 1], [0], [1]]) == [
        [1, 3],
        [],
        [],
    ]
    assert computed({"type": "bool_mask", "boundaries": [2], "default": None}, x=[[1.5, 2.5]], m=[[False, True]]) == [
        [1]
    ]
    assert computed({"type": "combine", "combiner": "mean", "default": -1}, x=[[1, 2, None], []]) == [1.5, -1]
    assert computed({"type": "combine", "value_map": {"a": 1.4}, "num_buckets": 9}, x=[["a", "z", "a"], ["z"]]) == [
        2,
        None,
    ]


@given(st.lists(st.integers(10**9, 2 * 10**9), min_size=1, max_size=5))
def test_calendar(seconds):
    times = [datetime.fromtimestamp(each, ZoneInfo("Asia/Kolkata")) for each in seconds]
    parts = ("minute", "hour", "weekday", "weekend", "day", "week", "month", "quarter")
    features = {part: {"type": "calendar", "input": "t", "part": part, "timezone": "Asia/Kolkata"} for part in parts}
    assert [list(row.values()) for row in transform(features, {"t": seconds}).to_pylist()] == [
        [
            t.minute,
            t.hour,
            t.weekday(),
            t.weekday() > 4,
            t.day - 1,
            t.isocalendar().week - 1,
            t.month - 1,
            (t.month - 1) // 3,
        ]
        for t in times
    ]


def test_tokenize_vocab_file_and_a_users_class(files):
    tokens = {"type": "tokenize", "tokenizer": "tokenizer.json", "max_length": 3}
    assert computed(tokens, x=["jam|rye|tea|oat", None, "", "fig"]) == [[2, 0, 1], [], [], [WORDS.index("fig") + 1]]
    assert computed({"type": "id", "vocab_file": "words.txt"}, x=["jam", "oat"]) == [3, 1]
    assert computed(STATELESS["cheaper"], price=["3", None]) == [1.5, 0]
    files.write(
        "operators.py", "class Discount:\n    def __init__(self, share): pass\n    def __call__(self, x): return 1 / 0"
    )
    with pytest.raises(RecmillError, match="operators.py:Discount failed: ZeroDivisionError"):
        computed(STATELESS["cheaper"], price=[1])


@pytest.mark.parametrize(
    "name", [name for name, spec in STATELESS.items() if not spec.keys() & {"sequence", "stub_type", "embedding_name"}]
)
def test_a_sequence_gives_at_each_step_what_the_plain_feature_gives(files, name):
    features = {name: STATELESS[name]} | ({"band": STATELESS["band"]} if name == "crossed" else {})
    features[name] = features[name] | {"crossed": {"input": ["word", "user"]}, "formula": {"expr": "price - user"}}.get(
        name, {}
    )
    flat = pa.Table.from_pylist(random_rows(0, 30))
    bounds = [0, 4, 4, 5, 30]
    nested = pa.table(
        {column: pa.ListArray.from_arrays(bounds, flat[column].combine_chunks()) for column in flat.column_names}
    )
    plain, steps = (
        transform(features, flat),
        transform(features | {name: features[name] | {"sequence": {"length": 20}}}, nested),
    )
    for column in plain.column_names:
        values = [
            each if isinstance(each, list) else [] if each is None else [each] for each in plain[column].to_pylist()
        ]
        assert steps[column].to_pylist() == [values[0:4], [], values[4:5], values[5:25]]


@pytest.mark.parametrize(
    "text", ["abs(" * 99 + "a" + ")" * 99, "a" + " + 0" * 99, "coalesce(" * 98 + "a" + ", 1)" * 98]
)
def test_the_deepest_expressions_allowed_work(text):
    assert transform({"f": {"type": "expr", "expr": text}}, {"a": ["2"]})["f"].to_pylist() == [2]


def test_features_feed_features():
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
    ("texts", "expected"),
    [
        (["2,5", "1,234", "-1.234,5", "0,123", "1 234,5", "7"], [2.5, 1.234, -1234.5, 0.123, 1234.5, 7]),
        (["1,234.5", "1,234,567", "1.234"], [1234.5, 1234567, 1.234]),
    ],
)
def test_decimal_commas_and_thousands(texts, expected):
    assert computed({"type": "raw"}, x=texts) == pytest.approx(expected)


ID = {"type": "id", "hash_bucket_size": 9}
GROUPED = {"type": "raw", "sequence": {"group": "g"}}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": {"type": "expr", "expr": "b"}, "b": {"type": "expr", "expr": "a"}}, "in a circle"),
        ({"a": ID | {"input": "feature:bb"}, "b": ID}, 'no feature "bb". Did you mean "b"'),
        ({"a": ID, "b": {"type": "id", "num_buckets": 9, "embedding_name": "a"}}, "shares a table with a"),
        ({"a": {"type": "expr", "expr": "md5(a)"}}, r"MD5\(a\).* not in the part of Spark SQL"),
        ({"a": {"type": "expr", "expr": "(" * 100 + "a" + ")" * 100}}, "nested at most 100"),
        ({"a": {"type": "expr", "expr": "(" * 5000 + "a" + ")" * 5000}}, "nested at most 100"),
        ({"a": {"type": "raw", "quantiles": 4}}, "to be fitted"),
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
        ({"unclear": {"type": "raw"}}, r'"1,234", row 1\). Say which is the decimal mark'),
        ({"mixed": {"type": "raw"}}, r'"1.234", row 2\). Say which is the decimal mark'),
    ],
)
def test_mistakes(features, message):
    rows = {"a": ["1;2", "1"], "b": ["1;2", "1;2"], "c": ["1;2", "3;x"], "long": ["a|" * 100_001, ""]}
    with pytest.raises(RecmillError, match=message):
        transform(features, rows | {"object": ['{"a": 1}', ""], "unclear": ["1,234", "5"], "mixed": ["2,5", "1.234"]})


def test_cases_from_a_file():
    """One JSON case a line, with a `feature`, its input `rows` and the `expected` values of each."""
    path = Path(os.environ.get("RECMILL_CASES", Path(__file__).parents[4] / "shared/cases/features.jsonl"))
    if not path.exists():
        pytest.skip("needs a file of cases, named by RECMILL_CASES")

    def flat(value):
        return [part for each in value for part in ("[", *flat(each), "]")] if isinstance(value, list) else [value]

    for case in map(json.loads, path.read_text().splitlines()):
        for row, expected in zip(case["rows"], case["expected"], strict=True):
            maps = {
                k: pa.array([list(v.items())], pa.map_(pa.string(), pa.float64()))
                for k, v in row.items()
                if isinstance(v, dict)
            }
            (found,) = transform({"f": case["feature"]}, {k: [v] for k, v in row.items()} | maps).to_pylist()
            values = found["f"] if isinstance(found["f"], list) else [] if found["f"] is None else [found["f"]]
            if isinstance(expected, dict):
                assert dict(zip(map(str, values), found["f__weight"], strict=True)) == expected, case["name"]
            else:
                assert flat(values) == pytest.approx(flat(expected), abs=1e-6), case["name"]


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
