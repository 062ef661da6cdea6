"""`overlap` against a line of Python for each method."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.operators.computing import TERMS, TEXTS, compute_feature


@given(st.lists(st.tuples(TERMS, TERMS), min_size=1, max_size=8))
def test_every_method_agrees_with_plain_python(rows):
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
        assert compute_feature({"type": "overlap", "method": method, "default": -7}, q=query, t=title) == pytest.approx(
            expected
        )
