"""`overlap` against a line of Python for each method."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.operators.computing import STRING_LIST, TERMS, compute_feature


@given(st.lists(st.tuples(TERMS, TERMS), min_size=1, max_size=8))
def test_every_method_agrees_with_plain_python(rows):
    def in_order(query, title):
        rest = iter(title)
        return all(term in rest for term in query)

    oracles = {
        "query_common_ratio": lambda query, title: sum(term in title for term in query) / len(query),
        "title_common_ratio": lambda query, title: sum(term in query for term in title) / len(title),
        "is_contain": in_order,
        "is_equal": lambda query, title: query == title,
        "index_of": lambda query, title: "".join(title).find("".join(query)),
    }
    queries, titles = (pa.array(column, STRING_LIST) for column in zip(*rows, strict=True))
    for method, oracle in oracles.items():
        expected = [float(oracle(query, title)) if query and title else -7 for query, title in rows]
        assert compute_feature(
            {"type": "overlap", "method": method, "default": -7}, q=queries, t=titles
        ) == pytest.approx(expected)
