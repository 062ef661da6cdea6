"""What every type of feature has: inputs, a computation over them, and an encoding."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, ValidationInfo, model_validator

from features.columns.column import MAX_CELL_VALUES, Column
from features.columns.ragged import Ragged, is_list, to_mask
from features.io.locations import Location
from features.operators.encoding import ID_OPTIONS, Encoding
from features.runtime.errors import RecmillError
from features.runtime.sections import Day, Names, Section, fingerprint, resolve_path


class SequenceSpec(Section):
    """Makes a feature's inputs, and so its values, sequences of steps."""

    delimiter: str = Field(";", min_length=1)
    length: int = Field(50, gt=0, le=MAX_CELL_VALUES)
    fields: Names | None = None
    """The inputs that are sequences, by default all. The others are the same at every step."""
    group: str | None = None

    def steps(self, column: Column) -> Ragged:
        """An empty step keeps its place. An empty sequence has no steps."""
        array = column.array
        if array.type == pa.string():
            column = column.holding(pc.split_pattern(pc.if_else(pc.equal(array, ""), None, array), self.delimiter))
        elif not is_list(array.type):
            present = to_mask(pc.invert(array.is_null(nan_is_null=True)))
            return Ragged(array.filter(present), present.astype(np.int64), True)
        return column.cells()


class Feature(Encoding):
    type: str
    input: Names = Field([])
    sequence: SequenceSpec | None = None
    stub_type: bool = False
    """Only feeds other features: it is not stored, and no model sees it."""
    embedding_name: str | None = None
    pooling: Literal["sum", "mean"] | None = None
    since: Day | None = None
    """Earlier days do not have it, and read as if its value were missing."""
    stepped: bool = False
    """Filled in by the trainer, and carried by an export: the model reads each step of this sequence on its own."""

    internal_keys: ClassVar[tuple[str, ...]] = ("loaded", "fitted", "stepped")
    arity: ClassVar[tuple[int, int]] = (1, 1)
    """The fewest and the most inputs."""
    newest_last: ClassVar[bool] = False
    """Whether its steps are stored from the oldest on. A log's own sequences are taken to begin with the newest."""
    several: ClassVar[bool] = False
    """Whether a row may have several values whatever its inputs are like."""
    files: ClassVar[tuple[str, ...]] = ("vocab_file",)
    """Options that name a file. Its content is read once, with the pipeline file, and travels from there."""

    @model_validator(mode="before")
    @classmethod
    def _with_files_read(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or "loaded" in given:
            return given
        named = {option: str(given[option]) for option in cls.files if given.get(option)}
        return given | {"loaded": {option: cls.read_file(option, path, info) for option, path in named.items()}}

    @classmethod
    def read_file(cls, option: str, path: str, info: ValidationInfo) -> str:
        try:
            content = Location.of(resolve_path(path, info)).read().decode("utf-8-sig")
        except (OSError, RecmillError):
            raise ValueError(f"{option}: cannot read {path}.") from None
        except UnicodeError:
            raise ValueError(f"{option}: {path} is not UTF-8 text.") from None
        if not content.strip():
            raise ValueError(f"{option}: {path} is empty.")
        return content

    @model_validator(mode="after")
    def _complete(self) -> Self:
        least, most = self.arity
        if not least <= len(self.input) <= most:
            wanted = str(least) if least == most else f"{least} to {most}"
            raise ValueError(f"a {self.type} feature takes {wanted} in `input`, not {len(self.input)}.")
        if self.sequence and not set(self.sequence.fields or ()) <= set(self.inputs):
            raise ValueError(f"sequence.fields must be among the inputs: {', '.join(self.inputs)}.")
        if self.stub_type or self.table_rows:
            return self
        if self.discrete:
            raise ValueError(f"give exactly one of {', '.join(ID_OPTIONS)}; for example `zch: {{size: 65536}}`.")
        if self.default is None:
            raise ValueError("a dense feature needs a number as its default. Null works with boundaries or stub_type.")
        return self

    @property
    def inputs(self) -> list[str]:
        """The names of the columns and features that `compute` is given."""
        return self.input

    @property
    def width(self) -> int:
        """How many numbers it gives a model directly."""
        return 0 if self.table_rows else self.value_dim

    @property
    def is_sequence(self) -> bool:
        return self.sequence is not None

    @property
    def step_count(self) -> int:
        """The most steps that a row has."""
        return self.sequence.length if self.sequence else 1

    @property
    def is_weighted(self) -> bool:
        return False

    @property
    def mean_pooled(self) -> bool:
        return self.pooling == "mean" or (self.pooling is None and self.is_sequence)

    def column(self, name: str) -> str:
        """The stored column that holds its keys, rows or numbers."""
        return f"{name}__key" if self.zch else name

    def meaning(self) -> dict[str, Any]:
        """What decides its stored values, but for fitting. A file counts by its content, wherever it lies."""
        contents = {option: fingerprint(content) for option, content in self.loaded.items()}
        return self.definition("loaded", "fitted", "pooling", "stepped") | contents

    def compute(self, inputs: Sequence[Column]) -> Column:
        """Its values before any default or encoding, a row for each of the inputs' rows."""
        raise NotImplementedError

    def weights(self, inputs: Sequence[Column]) -> Ragged:
        """If it `is_weighted`, a number for each value of `compute`."""
        raise NotImplementedError

    def made_of(self, numbers: pa.Array, origin: Column) -> Column:
        """Computed numbers as this feature's values. Taken as indices, they lose their fractions."""
        return origin.holding(pc.trunc(numbers) if self.num_buckets else numbers)
