"""The commonest features on Python lists of plain values. For a request's few rows, Arrow's calls cost far more.

`Evaluation` is the definition. These give the same, and raise `NotPlain` for any value that takes more thought.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.column import MAX_CELL_VALUES
from features.columns.hashing import hash_texts
from features.columns.values import DEFAULT_SEPARATOR, EXACT_FLOAT_LIMIT
from features.operators.base import Feature
from features.operators.encoding import OOV_ROW, FittedValues
from features.operators.multi_input.combo import ComboFeature
from features.operators.single_input.id import IdFeature
from features.operators.single_input.raw import RawFeature
from features.runtime.value_limit import check_value_count

NoneType = type(None)
PlainValues = Sequence[Any]
EncodedValues = tuple[np.ndarray, np.ndarray | None]
"""Keys, table rows or numbers, and how many each row has. None stands for one each."""


class NotPlainValues(Exception):
    pass


def id_texts(values: PlainValues) -> list[str | None]:
    """One id a row, as its text."""
    kinds = set(map(type, values))
    if not kinds <= {str, int, NoneType}:
        raise NotPlainValues
    found = [None if value is None else str(value) for value in values] if int in kinds else list(values)
    if str in kinds and DEFAULT_SEPARATOR in "".join(filter(None, found)):
        raise NotPlainValues
    return [text or None for text in found] if "" in found else found


def cross_ids(columns: Sequence[Sequence[str | None]]) -> list[str | None]:
    """As `length_prefixed`. A column of one row stands for all."""
    rows, joined = max(map(len, columns)), None
    for column in columns:
        check_value_count(len(column[0] or "") * rows // 8 if len(column) < rows else 0, "a field of the context")
        own = [text and f"{len(text.encode())}:{text}" for text in column] * (rows // len(column))
        joined = own if joined is None else [a and b and a + b for a, b in zip(joined, own, strict=True)]
    return joined or []


def hash_ids(found: Sequence[str | None]) -> np.ndarray:
    """-1 for a null."""
    own = hash_texts(pa.array(found, pa.large_binary()))
    if None in found:
        own[[text is None for text in found]] = -1
    return own


def list_encoder(feature: Feature) -> Callable[[Sequence[PlainValues]], EncodedValues] | None:
    """From the values of each of its inputs. None for a feature that has no plain form."""
    if feature.sequence or feature.is_weighted or feature.num_buckets:
        return None
    if type(feature) is IdFeature:
        return _Ids(feature)
    if type(feature) is ComboFeature and not (feature.separator or feature.has_vocabulary):
        encoded = _Ids(feature).encoded
        return lambda inputs: encoded(cross_ids([id_texts(values) for values in inputs]))
    normalizer = (feature.fitted or FittedValues()).normalizer or feature.normalizer
    if type(feature) is RawFeature and feature.value_dim == 1 and not (normalizer and normalizer.expr):
        return _Numbers(feature, normalizer.apply_numpy if normalizer else None)
    return None


class _Ids:
    def __init__(self, feature: Feature) -> None:
        self.separator, self.default, self.size = feature.separator, feature.default_id, feature.hash_bucket_size
        self.words = feature.vocabulary if feature.has_vocabulary else None

    def __call__(self, inputs: Sequence[PlainValues]) -> EncodedValues:
        (values,), kinds = inputs, set(map(type, inputs[0]))
        if list in kinds and kinds <= {list, NoneType}:
            cells = [id_texts(cell or ()) for cell in values]
        elif not self.separator:
            return self.encoded(id_texts(values))
        elif int in kinds:
            raise NotPlainValues
        else:
            cells = [[*text.split(self.separator)] if text else [] for text in id_texts(values)]
        if max(map(len, cells)) > MAX_CELL_VALUES:
            raise NotPlainValues
        filler = [self.default] if self.default else []
        kept = [[text for text in cell if text] or filler for cell in cells]
        return self._rows(list(chain.from_iterable(kept))), np.array(list(map(len, kept)))

    def encoded(self, found: list[Any]) -> EncodedValues:
        if None not in found:
            return self._rows(found), None
        if self.default:
            return self._rows([text or self.default for text in found]), None
        return self._rows([text for text in found if text]), np.array([text is not None for text in found], np.int64)

    def _rows(self, found: list[str]) -> np.ndarray:
        if self.words is not None:
            return np.array([self.words.get(text, OOV_ROW) for text in found], np.int64)
        own = hash_texts(pa.array(found, pa.large_binary()))
        return own % self.size if self.size else own


class _Numbers:
    def __init__(self, feature: Feature, scaled: Callable[[np.ndarray], np.ndarray] | None) -> None:
        self.scaled, self.default = scaled, None if feature.default is None else feature.default_numbers[0]
        boundaries = feature.boundaries or (feature.fitted or FittedValues()).boundaries or []
        self.boundaries = np.array(boundaries) if feature.table_rows else None

    def __call__(self, inputs: Sequence[PlainValues]) -> EncodedValues:
        if not set(map(type, inputs[0])) <= {int, float, NoneType}:
            raise NotPlainValues
        try:
            numbers = np.array(inputs[0], np.float64)
        except OverflowError:
            raise NotPlainValues from None
        missing = np.isnan(numbers)
        if (abs(numbers) >= EXACT_FLOAT_LIMIT).any():
            raise NotPlainValues
        if self.scaled and (abs(numbers := self.scaled(numbers)) >= EXACT_FLOAT_LIMIT).any():
            raise NotPlainValues
        if missing.any():
            if self.default is None:
                raise NotPlainValues
            numbers[missing] = self.default
        if self.boundaries is None:
            return numbers.astype(np.float32), None
        return self.boundaries.searchsorted(numbers, "right"), None
