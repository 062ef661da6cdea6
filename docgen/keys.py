"""Reads the keys that a user can write in a section from its pydantic model.

Descriptions are parsed from the source here. Pydantic's `use_attribute_docstrings` would do that on every import.
"""

import ast
import inspect
import sys
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel

from docgen.value_schemas import Schema, field_schemas
from features.io.file_layout import FileLayout
from features.operators.encoding import Encoding
from trainer.config.sections.model import InputEncoderSpec

SectionClass = type[BaseModel]
_LISTED_LAST = (FileLayout, Encoding, InputEncoderSpec)
"""Base classes whose keys matter less to a reader than those of their subclasses."""


@dataclass(frozen=True)
class Key:
    """One key of a pipeline file."""

    name: str
    docstring: str
    """Markdown. It is empty if the field has no docstring."""
    schema: Schema
    """The JSON Schema of the value."""
    required: bool = False
    default: Any = None
    owner: type | None = None
    """The class that declares the field."""
    section: SectionClass | None = None
    """The model of the value, or of its items, if that has keys in turn."""

    @property
    def description(self) -> str:
        """The docstring, or without one, the first paragraph of the section's."""
        return self.docstring or (class_docstring(self.section).partition("\n\n")[0] if self.section else "")


@cache
def keys_of(section: SectionClass) -> tuple[Key, ...]:
    """Returns the keys in the order in which to list them. Fields marked `SkipJsonSchema` are left out."""
    keys = []
    for name, schema in field_schemas(section).items():
        field = section.model_fields[name]
        owners = [base for base in section.__mro__ if name in inspect.get_annotations(base)]
        docstring = next(filter(None, (_field_docstrings(owner).get(name) for owner in owners)), "")
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        keys.append(
            Key(name, docstring, schema, field.is_required(), default, owners[0], _section_in(field.annotation))
        )
    return tuple(sorted(keys, key=lambda key: (key.name != "type", not key.required, key.owner in _LISTED_LAST)))


def class_docstring(cls: type) -> str:
    """Returns the class's docstring, without falling back on a base class's as `inspect.getdoc` does."""
    return inspect.cleandoc(cls.__doc__ or "")


def _section_in(annotation: Any) -> SectionClass | None:
    if arguments := get_args(annotation):
        return next(filter(None, map(_section_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None


@cache
def _field_docstrings(cls: type) -> dict[str, str]:
    definition = reduce(_class_named, cls.__qualname__.split("."), _module_tree(cls.__module__))
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text).strip()
    return docstrings


@cache
def _module_tree(name: str) -> ast.Module | ast.ClassDef:
    return ast.parse(inspect.getsource(sys.modules[name]))


def _class_named(parent: ast.Module | ast.ClassDef, name: str) -> ast.Module | ast.ClassDef:
    return next(node for node in parent.body if isinstance(node, ast.ClassDef) and node.name == name)
