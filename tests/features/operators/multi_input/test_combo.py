"""`combo` against itertools.product."""

import itertools

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from recmill import transform
from tests.support.project import hash_key

ZCH = {"type": "id", "zch": {"size": 8}}


@given(st.lists(st.tuples(*[st.lists(st.text("a_:1é", min_size=1, max_size=3), max_size=3)] * 3), max_size=6))
def test_a_combo_is_the_product_of_its_inputs(rows):
    table = {name: pa.array([row[n] for row in rows], pa.list_(pa.string())) for n, name in enumerate("abc")}
    keys = transform({"x": {"type": "combo", "input": list("abc"), "zch": {"size": 8}}}, table)["x__key"].to_pylist()
    assert keys == [
        [hash_key("".join(f"{len(part.encode())}:{part}" for part in parts)) for parts in itertools.product(*row)]
        for row in rows
    ]


def test_hashed_combinations_are_unambiguous_and_a_vocabularys_are_joined_by_underscores():
    table = {"a": ["x_y", "x", None], "b": ["z", "y_z", "z"]}
    first, second, missing = transform({"x": ZCH | {"type": "combo", "input": ["a", "b"]}}, table)[0].to_pylist()
    assert first != second
    assert missing is None
    words = {"type": "combo", "input": ["a", "b"], "vocab_list": ["x_y_z"]}
    assert transform({"x": words}, table)["x"].to_pylist() == [2, 2, None]
