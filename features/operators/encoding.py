"""From a feature's values to a model's ids or numbers. Every type of feature has these options."""

from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr, model_validator

from features.columns.column import Column, blame_parent_rows
from features.columns.hashing import KeyIndex, hash_texts
from features.columns.ragged import Ragged, to_mask
from features.operators.normalizers import Normalizer
from features.runtime.sections import PathOrUri, Section
from features.zch.policy import ZchSpec

DEFAULT_ROW, OOV_ROW = 0, 1
ID_OPTIONS = ("zch", "hash_bucket_size", "num_buckets", "vocab_list", "vocab_dict", "vocab_file", "vocab")
NUMBER_OPTIONS = ("value_dim", "normalizer", "boundaries", "quantiles")


class VocabSpec(Section):
    """A vocabulary of the commonest values, to be fitted."""

    size: int = Field(gt=0, le=1_000_000)
    min_count: int = Field(1, gt=0)


class FittedValues(Section):
    words: list[str] | None = None
    normalizer: Normalizer | None = None
    boundaries: list[float] | None = None


class Encoding(Section):
    separator: str | None = Field(None, min_length=1)
    default: StrictStr | StrictBool | StrictInt | StrictFloat | list[float] | None = ""
    """Empty text means the usual: no id, or the number 0."""

    zch: ZchSpec | None = None
    hash_bucket_size: int | None = Field(None, gt=0, lt=2**63)
    num_buckets: int | None = Field(None, gt=0, lt=2**53)
    vocab_list: list[str] | None = Field(None, min_length=1)
    vocab_dict: dict[str, int] | None = Field(None, min_length=1)
    vocab_file: PathOrUri | None = None
    vocab: VocabSpec | None = None
    need_discrete: bool = False
    """For a stub, which has none of the above: its values are ids."""

    value_dim: int = Field(1, gt=0, le=100_000)
    normalizer: Normalizer | None = None
    boundaries: list[float] | None = Field(None, min_length=1)
    quantiles: int | None = Field(None, ge=2, le=10_000)

    # Filled in by recmill, and carried by an export.
    loaded: dict[str, str] = Field({}, repr=False)
    """The content of each file that an option names."""
    fitted: FittedValues | None = Field(None, repr=False)

    gives: ClassVar[Literal["ids", "numbers", "either"]] = "either"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self._given(ID_OPTIONS)[1:] or (self.boundaries and self.quantiles):
            raise ValueError(f"give exactly one of {', '.join(self._given((*ID_OPTIONS, 'boundaries', 'quantiles')))}.")
        if self.discrete:
            self._check_ids()
        else:
            self._check_numbers()
        return self

    def _given(self, options: tuple[str, ...]) -> list[str]:
        return [name for name in options if getattr(self, name) != type(self).model_fields[name].default]

    def _check_ids(self) -> None:
        if self.gives == "numbers":
            raise ValueError("this type gives numbers, not ids. For an embedding, use boundaries or quantiles.")
        if unused := self._given(NUMBER_OPTIONS):
            raise ValueError(f"{unused[0]} is for numbers, and this feature gives ids.")
        if isinstance(self.default, list | float):
            raise ValueError("the default of an id is text or an integer.")
        if (words := self._words) and len(set(words)) < len(words):
            raise ValueError("the vocabulary holds a word twice.")
        if self.vocab_dict and min(self.vocab_dict.values()) <= OOV_ROW:
            raise ValueError("indices in vocab_dict start at 2: 0 is kept for the default and 1 for unknown words.")
        count, default = self.id_count, self.default_id
        if count and default and not (default.isdigit() and int(default) < count):
            raise ValueError(f"default must be a whole number from 0 to {count - 1}.")

    def _check_numbers(self) -> None:
        if self.boundaries and any(low >= high for low, high in pairwise(self.boundaries)):
            raise ValueError("boundaries must rise.")
        if isinstance(self.default, list) and len(self.default) != self.value_dim:
            raise ValueError(f"default has {len(self.default)} numbers, but value_dim is {self.value_dim}.")
        try:
            finite = self.default is None or np.isfinite(self.default_numbers).all()
        except ValueError:
            finite = False
        if not finite:
            raise ValueError(f'default must be a number, not "{self.default}".')

    @property
    def discrete(self) -> bool:
        """Whether its values are ids, not numbers."""
        return self.gives == "ids" or self.need_discrete or self.encodes_ids

    @property
    def encodes_ids(self) -> bool:
        return bool(self._given(ID_OPTIONS))

    @property
    def id_count(self) -> int | None:
        """If its ids are the whole numbers below some count, that count."""
        return self.num_buckets

    @property
    def needs_fit(self) -> bool:
        return self.fitted is None and bool(
            self.vocab or self.quantiles or (self.normalizer and self.normalizer.needs_fit)
        )

    @property
    def table_rows(self) -> int | None:
        """The height of its embedding table, which fitting does not change. None if it has none."""
        if self.zch:
            return self.zch.layout.rows
        if self.vocab:
            return self.vocab.size + OOV_ROW + 1
        if self.vocabulary:
            return max(self.vocabulary.values()) + 1
        return len(self.boundaries) + 1 if self.boundaries else self.hash_bucket_size or self.id_count or self.quantiles

    @property
    def has_words(self) -> bool:
        return bool(self.vocab or self.vocabulary)

    @property
    def default_id(self) -> str | None:
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return None if self.default in ("", None) else str(self.default)

    @property
    def default_numbers(self) -> np.ndarray:
        return np.atleast_1d(np.array(self.default or 0, np.float64))

    @property
    def _words(self) -> list[str]:
        from_file = [line for line in self.loaded.get("vocab_file", "").replace("\r\n", "\n").split("\n") if line]
        return self.vocab_list or from_file or (self.fitted and self.fitted.words) or []

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        words = self.vocab_dict or {word: index for index, word in enumerate(self._words, OOV_ROW + 1)}
        return {self.default_id: DEFAULT_ROW} | words if self.default_id and (words or self.vocab) else words

    @cached_property
    def _lookup(self) -> tuple[pa.Array, pa.Array]:
        return pa.array(list(self.vocabulary), pa.string()), pa.array(list(self.vocabulary.values()), pa.int64())

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex.of(self._lookup[0])

    def shared_options(self) -> dict[str, Any]:
        """What a feature needs in order to give the ids or numbers that this one gives for the same values."""
        options = self.model_dump(mode="json", exclude_defaults=True, include={*ID_OPTIONS, *NUMBER_OPTIONS, "default"})
        file = {"loaded": {"vocab_file": self.loaded["vocab_file"]}} if self.vocab_file else {}
        return options | file | ({"num_buckets": self.id_count} if self.id_count else {})

    def typed(self, column: Column) -> Ragged:
        """Each row's values as they come: the text of ids, or numbers with nulls among them."""
        return column.ids(self.separator) if self.discrete else column.numbers(self.separator)

    def completed(self, values: Ragged, column: Column) -> Ragged:
        """What other features are fed: ids' text, or normalized numbers or their buckets; the default where missing."""
        if self.discrete:
            return values.fill_empty(pa.array([self.default_id])) if self.default_id else values
        fitted = self.fitted or FittedValues()
        if normalizer := fitted.normalizer or self.normalizer:
            with blame_parent_rows(values.parents, len(values)):
                values = values.holding(normalizer.apply(values.values))
        bucketed = bool(self.boundaries or self.quantiles)
        if self._takes_any_count:
            values = values.drop_null()
            values = values if self.default is None else values.fill_empty(pa.array(self.default_numbers))
        else:
            values = self._vectors(values, column)
        if not bucketed:
            return values
        numbers = values.values.to_numpy(zero_copy_only=False)
        return values.holding(np.searchsorted(self.boundaries or fitted.boundaries or [], numbers, side="right"))

    def encode(self, values: Ragged, origin: Column) -> pa.Array:
        """From `completed` values to what is stored: keys, table rows or float32."""
        if not self.discrete:
            if self.table_rows:
                return values.to_arrow()
            numbers = values.values.to_numpy(zero_copy_only=False)
            origin.refuse(
                values, np.abs(numbers) > np.finfo(np.float32).max, "are too large for float32", "Normalize them."
            )
            return values.holding(numbers.astype(np.float32)).to_arrow()
        if self.has_words:
            words, rows = self._lookup
            few = len(words) > 4 * len(values.values)
            places = self._index.index_in(values.values) if few else pc.index_in(values.values, words)
            ids = rows.take(places).fill_null(OOV_ROW)
        elif count := self.id_count:
            digits = pc.extract_regex(values.values, r"^(?P<number>\d{1,16})(?:\.0*)?$")
            ids = pc.struct_field(digits, "number").cast(pa.int64()).fill_null(count)
            fix = "Raise num_buckets, or use zch or hash_bucket_size, which take any id."
            origin.refuse(
                values, to_mask(pc.greater_equal(ids, count)), f"are not whole numbers from 0 to {count - 1}", fix
            )
        else:
            keys = hash_texts(values.values)
            ids = keys % self.hash_bucket_size if self.hash_bucket_size else keys
        return values.holding(ids).to_arrow()

    @property
    def _takes_any_count(self) -> bool:
        return self.discrete or (bool(self.boundaries or self.quantiles) and self.value_dim == 1)

    def require_width(self, values: Ragged, origin: Column) -> None:
        if not self._takes_any_count:
            dim = self.value_dim
            problem = "hold more than one number" if dim == 1 else f"do not hold {dim} numbers"
            bad = (values.drop_null().lengths > 0) & (values.lengths != dim)
            origin.refuse_rows(bad, problem, "Check value_dim and separator.")

    def _vectors(self, numbers: Ragged, origin: Column) -> Ragged:
        one_each = self.value_dim == 1 and not (numbers.listed or numbers.values.null_count) and numbers.lengths.all()
        if one_each and not np.isnan(numbers.values.to_numpy()).any():
            return numbers
        self.require_width(numbers, origin)
        dim, present = self.value_dim, numbers.drop_null().lengths > 0
        matrix = np.full((len(numbers), dim), np.nan)
        given = numbers.values.to_numpy(zero_copy_only=False)
        matrix[present] = given[np.repeat(present, numbers.lengths)].reshape(-1, dim)
        if self.default is not None:
            matrix = np.where(np.isnan(matrix), self.default_numbers, matrix)
        return Ragged(pa.array(matrix.ravel(), from_pandas=True), np.full(len(numbers), dim), dim > 1).drop_null()
