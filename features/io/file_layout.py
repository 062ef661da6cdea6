"""The keys of a pipeline file that say how a file's bytes become columns. docs/input.md describes each."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from features.runtime.sections import Names, Section


class FileLayout(Section):
    """The base of every section that names input files. Whatever is left unset is detected from the file."""

    format: str | None = None
    delimiter: str | None = Field(None, min_length=1)
    quote: str | None = Field(None, max_length=1)
    columns: list[str] | None = Field(None, min_length=1)
    encoding: str = "utf-8"
    multiline: bool = False
    decimal: Literal[".", ","] | None = None
    null_values: Names = Field([])

    @field_validator("delimiter")
    @classmethod
    def _tab_by_name(cls, delimiter: str | None) -> str | None:
        return "\t" if delimiter in ("\\t", "tab") else delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f'"{encoding}" is not an encoding. Usual ones are utf-8, utf-16 and cp1252.') from None

    @field_validator("columns")
    @classmethod
    def _distinct_columns(cls, columns: list[str] | None) -> list[str] | None:
        if columns and len(set(columns)) < len(columns):
            raise ValueError("a name is given twice.")
        return columns
