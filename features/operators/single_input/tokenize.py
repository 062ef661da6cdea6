"""`tokenize`: the token ids of a text, from a Hugging Face tokenizer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pydantic import Field, ValidationInfo, model_validator

from features.columns.column import MAX_CELL_VALUES, Column
from features.columns.values import as_text
from features.operators.base import Feature


def _import_tokenizer_class() -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("tokenize needs a package, on executors too: pip install 'tokenizers>=1'") from None
    return Tokenizer


@lru_cache(8)
def _load_tokenizer(tokenizer_json: str) -> Any:
    tokenizer_class = _import_tokenizer_class()
    try:
        return tokenizer_class.from_str(tokenizer_json).compile()
    except Exception as error:
        raise ValueError(f"tokenizer: this is not a tokenizer.json ({error}).") from None


class TokenizeFeature(Feature):
    """The token ids of a text, from a Hugging Face tokenizer, without special tokens.

    The table gets one row for each token of the tokenizer. This type needs recmill's `text` extra. To split a text
    at spaces without a tokenizer, use the type `id` with `separator: " "`.

    ```yaml
    features:
      title_tokens: {type: tokenize, input: title, tokenizer: tokenizer.json}
    ```
    """

    tokenizer: str
    """The path of a `tokenizer.json`, or the name of a model on the Hugging Face Hub. The tokenizer is saved with the
    model, and editing it changes the feature.
    """
    max_length: int = Field(512, gt=0, le=MAX_CELL_VALUES)
    """The most tokens to keep, from the start of the text."""

    type_name = "tokenize"
    output_kind = "ids"
    multi_valued = True
    file_options = (*Feature.file_options, "tokenizer")
    required_packages = ("tokenizers",)

    @model_validator(mode="before")
    @classmethod
    def _require_tokenizer(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and not entry.get("tokenizer"):
            raise ValueError(
                "tokenize needs `tokenizer`: the path of a Hugging Face tokenizer.json, or the name of a model on the "
                'Hugging Face Hub. To split the text at spaces instead, use {type: id, separator: " ", '
                "hash_bucket_size: 10000}."
            )
        return entry

    @classmethod
    def read_file(cls, option: str, path: str, info: ValidationInfo) -> str:
        if option != "tokenizer" or path.endswith(".json"):
            return super().read_file(option, path, info)
        tokenizer_class = _import_tokenizer_class()
        try:
            return str(tokenizer_class.from_pretrained(path).to_str())
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise ValueError(f'tokenizer: cannot fetch "{path}" from the Hugging Face Hub: {reason}') from None

    @property
    def id_count(self) -> int | None:
        return self.num_buckets if self.encodes_ids else int(_load_tokenizer(self.loaded["tokenizer"]).get_vocab_size())

    def compute(self, inputs: Sequence[Column]) -> Column:
        (column,) = inputs
        if pa.types.is_nested(column.array.type):
            column.raise_wrong_type("one text a row")
        # The library takes Python strings, so each distinct text is tokenized once. With padding, a text's ids would
        # depend on the others in its batch.
        texts = as_text(column.array).dictionary_encode()
        encodings = _load_tokenizer(self.loaded["tokenizer"]).encode_batch(
            texts.dictionary.to_pylist(), add_special_tokens=False, padding=None, truncation=None
        )
        ids = pa.array([encoding.ids[: self.max_length] for encoding in encodings], pa.list_(pa.int64()))
        return column.with_values(ids.take(texts.indices))
