"""Work within each row of ragged columns, for all rows at once."""

from typing import Literal

import numpy as np
import pyarrow as pa

from features.columns.ragged import Ragged

Combiner = Literal["sum", "mean", "min", "max"]


def row_scoped_codes(*columns: Ragged) -> list[np.ndarray]:
    """A number for each text, equal just where the text and its row are."""
    encoded = pa.concat_arrays([column.values for column in columns]).dictionary_encode()
    own = np.split(encoded.indices.to_numpy(), np.cumsum([len(column.values) for column in columns])[:-1])
    return [column.parents * len(encoded.dictionary) + words for column, words in zip(columns, own, strict=True)]


def find_in_rows(needles: Ragged, haystack: Ragged) -> np.ndarray:
    """For each needle, where its row's haystack first has it, as an index into the haystack's values; or -1."""
    wanted, present = row_scoped_codes(needles, haystack)
    order = np.append(np.argsort(present, kind="stable"), -1)
    found = order[np.searchsorted(present, wanted, sorter=order[:-1])]
    return np.where(np.append(present, -1)[found] == wanted, found, -1)


def reduce_rows(numbers: np.ndarray, lengths: np.ndarray, combiner: Combiner) -> np.ndarray:
    """Reduces each row's run of `numbers`, which may be vectors. A row with none gives NaN."""
    result = np.full((len(lengths), *numbers.shape[1:]), np.nan)
    filled = lengths > 0
    reducer = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}[combiner]
    result[filled] = reducer.reduceat(numbers, (np.cumsum(lengths) - lengths)[filled])
    return (result.T / np.maximum(lengths, 1)).T if combiner == "mean" else result
