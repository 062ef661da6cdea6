"""`python`: a class of the user's own. Its file's text travels with the pipeline, to executors and into exports."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field, ValidationInfo, model_validator

from features.columns.column import Column
from features.columns.ragged import as_list_column
from features.columns.values import to_plain_array
from features.operators.base import Feature
from features.runtime.errors import RecmillError
from features.runtime.user_code import load_user_module


class PythonFeature(Feature):
    operator: str = Field(pattern=r"\.py:\w+$")
    """`file.py:Class`. It is made with `options`, and called with an Arrow array for each input."""
    options: dict[str, Any] = Field({})
    input_types: list[Literal["text", "number", "texts", "numbers"]] | None = None

    arity: ClassVar[tuple[int, int]] = (1, 64)
    several: ClassVar[bool] = True
    files: ClassVar[tuple[str, ...]] = (*Feature.files, "operator")

    @classmethod
    def read_file(cls, option: str, path: str, info: ValidationInfo) -> str:
        return super().read_file(option, path.rpartition(":")[0] or path if option == "operator" else path, info)

    @model_validator(mode="after")
    def _can_be_made(self) -> Self:
        if self.input_types and len(self.input_types) != len(self.input):
            raise ValueError("input_types needs one entry for each input.")
        try:
            self._instance()
        except Exception as error:
            raise ValueError(f"cannot make {self.operator}: {type(error).__name__}: {error}") from None
        return self

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | {"class": self.operator.rpartition(":")[2]}

    def _instance(self) -> Any:
        return getattr(load_user_module(self.loaded["operator"]), self.operator.rpartition(":")[2])(**self.options)

    def compute(self, inputs: Sequence[Column]) -> Column:
        # Inputs have stated types, or the class would see text from a CSV file and integers from a request.
        arrays = [
            self._argument(column, kind)
            for column, kind in zip(inputs, self.input_types or ["text"] * len(inputs), strict=True)
        ]
        try:
            result = self._instance()(*arrays)
            array = to_plain_array(result if isinstance(result, pa.Array | pa.ChunkedArray) else pa.array(result))
        except Exception as error:
            raise RecmillError(
                f"{self.operator} failed: {type(error).__name__}: {' '.join(str(error).split())}"
            ) from error
        if len(array) != len(inputs[0]):
            raise RecmillError(f"{self.operator} gave {len(array):,} values for {len(inputs[0]):,} rows.")
        return Column(f"({self.operator})", array)

    def _argument(self, column: Column, kind: str) -> pa.Array:
        if kind in ("text", "number"):
            return column.id() if kind == "text" else column.number()
        return as_list_column((column.ids if kind == "texts" else column.numbers)(self.separator).to_arrow())
