"""Checks `kv_dot` and weighted ids, which parse maps alike, against Python dicts."""

from hypothesis import given
from hypothesis import strategies as st

from recmill import transform
from tests.features.operators.computing import MAPS, compute_feature, map_forms


@given(st.lists(st.tuples(MAPS, MAPS), min_size=1, max_size=6))
def test_products_and_weights_are_the_same_whatever_form_the_maps_have(rows):
    left_forms, right_forms = map_forms([row[0] for row in rows]), map_forms([row[1] for row in rows])
    first_word_row = 2  # row 0 is the default's, and row 1 is for unknown words
    # Reversing one list pairs columns of unlike forms.
    for left_column, right_column in zip(left_forms, reversed(right_forms), strict=True):
        assert compute_feature({"type": "kv_dot"}, a=left_column, b=right_column) == [
            sum(value * right_map.get(key, 0) for key, value in left_map.items()) for left_map, right_map in rows
        ]
        stored = transform(
            {"a": {"type": "id", "weighted": True, "vocab_list": list("abcd")}}, {"a": left_column}
        ).to_pylist()
        assert [dict(zip(stored_row["a"], stored_row["a__weight"], strict=True)) for stored_row in stored] == [
            {"abcd".index(key) + first_word_row: value for key, value in left_map.items()} for left_map, _ in rows
        ]
