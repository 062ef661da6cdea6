"""`kv_dot`, and the weighted ids that are read in the same way, against Python's dicts."""

from hypothesis import given
from hypothesis import strategies as st

from recmill import transform
from tests.features.operators.computing import MAPS, compute_feature, map_forms


@given(st.lists(st.tuples(MAPS, MAPS), min_size=1, max_size=6))
def test_products_and_weights_are_the_same_whatever_form_the_maps_have(rows):
    left, right = map_forms([row[0] for row in rows]), map_forms([row[1] for row in rows])
    for a, b in zip(left, reversed(right), strict=True):
        assert compute_feature({"type": "kv_dot"}, a=a, b=b) == [
            sum(v * y.get(k, 0) for k, v in x.items()) for x, y in rows
        ]
        stored = transform({"a": {"type": "id", "weighted": True, "vocab_list": list("abcd")}}, {"a": a}).to_pylist()
        assert [dict(zip(r["a"], r["a__weight"], strict=True)) for r in stored] == [
            {"abcd".index(k) + 2: v for k, v in x.items()} for x, _ in rows
        ]
