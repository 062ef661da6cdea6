"""`overlap`: how the terms of a query stand in a title. If either is missing, so is the result."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.operators.base import Feature
from features.operators.rowwise import find_in_rows, reduce_rows, row_scoped_codes
from features.runtime.compiled import compiled


class OverlapFeature(Feature):
    method: Literal["query_common_ratio", "title_common_ratio", "is_contain", "is_equal", "index_of"]

    arity: ClassVar[tuple[int, int]] = (2, 2)

    def compute(self, inputs: Sequence[Column]) -> Column:
        query, title = (column.ids(self.separator) for column in inputs)
        if self.method.endswith("ratio"):
            terms, others = (query, title) if self.method.startswith("query") else (title, query)
            result = reduce_rows((find_in_rows(terms, others) >= 0).astype(np.float64), terms.lengths, "mean")
        else:
            in_order, index = _occurrences(*row_scoped_codes(query, title), query.offsets, title.offsets)
            results = {
                "is_contain": in_order,
                "index_of": index,
                "is_equal": in_order & (query.lengths == title.lengths),
            }
            result = results[self.method].astype(np.float64)
        return self.made_of(pa.array(result, mask=(query.lengths == 0) | (title.lengths == 0)), inputs[0])


@compiled
def _occurrences(
    queries: np.ndarray, titles: np.ndarray, bounds: np.ndarray, title_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each title has its query's terms in order, and where it first has them side by side."""
    in_order, index = np.zeros(len(bounds) - 1, np.bool_), np.full(len(bounds) - 1, -1)
    for row in range(len(index)):
        query, title = queries[bounds[row] : bounds[row + 1]], titles[title_bounds[row] : title_bounds[row + 1]]
        matched = 0
        for term in title:
            matched += matched < len(query) and query[matched] == term
        in_order[row] = matched == len(query)
        for start in range(len(title) - len(query) + 1 if in_order[row] else 0):
            matched = 0
            while matched < len(query) and query[matched] == title[start + matched]:
                matched += 1
            if matched == len(query):
                index[row] = start
                break
    return in_order, index
