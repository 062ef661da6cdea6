"""`overlap`: how well the terms of a query match those of a title. If either is missing, so is the result."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.ragged import Ragged
from features.operators.base import Feature
from features.operators.rowwise import find_in_rows, reduce_rows, row_scoped_codes
from features.runtime.compiled import compiled


class OverlapFeature(Feature):
    """How well the terms of a query, the first input, match those of a title, the second input.

    The result is missing if either input is.

    ```yaml
    features:
      query_match: {type: overlap, input: [query, title], separator: " ", method: query_common_ratio}
    ```
    """

    method: Literal["query_common_ratio", "title_common_ratio", "is_contain", "is_equal", "index_of"]
    """What to measure.

    - `query_common_ratio`: the fraction of the query's terms that are in the title.
    - `title_common_ratio`: the fraction of the title's terms that are in the query.
    - `is_contain`: 1 if the title has all of the query's terms in the same order, and otherwise 0.
    - `is_equal`: 1 if both have exactly the same terms in the same order, and otherwise 0.
    - `index_of`: the first position, from 0, at which the title has the query's terms side by side, or -1.
    """

    type_name = "overlap"
    arity = (2, 2)

    @property
    def reads_ids(self) -> bool:
        return True

    def compute(self, inputs: Sequence[Column]) -> Column:
        query, title = (column.ids(self.separator) for column in inputs)
        result = self._compare(query, title).astype(np.float64)
        missing = (query.lengths == 0) | (title.lengths == 0)
        return self.numeric_result(pa.array(result, mask=missing), inputs[0])

    def _compare(self, query: Ragged, title: Ragged) -> np.ndarray:
        if self.method == "query_common_ratio":
            return _share_found(query, title)
        if self.method == "title_common_ratio":
            return _share_found(title, query)
        is_subsequence, first_index = _find_queries(*row_scoped_codes(query, title), query.offsets, title.offsets)
        if self.method == "is_equal":
            return is_subsequence & (query.lengths == title.lengths)
        return is_subsequence if self.method == "is_contain" else first_index


def _share_found(needles: Ragged, haystack: Ragged) -> np.ndarray:
    return reduce_rows((find_in_rows(needles, haystack) >= 0).astype(np.float64), needles.lengths, "mean")


@compiled
def _find_queries(
    queries: np.ndarray, titles: np.ndarray, query_offsets: np.ndarray, title_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each row whether the query is a subsequence of the title, and its first index as a run, or -1."""
    row_count = len(query_offsets) - 1
    is_subsequence = np.zeros(row_count, np.bool_)
    first_index = np.full(row_count, -1)
    for row in range(row_count):
        query = queries[query_offsets[row] : query_offsets[row + 1]]
        title = titles[title_offsets[row] : title_offsets[row + 1]]
        matched = 0
        for term in title:
            if matched < len(query) and query[matched] == term:
                matched += 1
        if matched < len(query):
            continue
        is_subsequence[row] = True
        for start in range(len(title) - len(query) + 1):
            matched = 0
            while matched < len(query) and query[matched] == title[start + matched]:
                matched += 1
            if matched == len(query):
                first_index[row] = start
                break
    return is_subsequence, first_index
