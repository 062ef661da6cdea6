"""Says in words what values a key takes, from its JSON Schema, and what its default is."""

import json
import re
from typing import Any

from pydantic import BaseModel, ByteSize
from pydantic_core import to_jsonable_python

from docgen.keys import Key
from docgen.pages.markdown import series
from docgen.value_schemas import NULL, SIZE, Schema, shorthand_key
from features.runtime.sections import TypedSection

_NOUNS = {
    "string": ("string", "strings"),
    "integer": ("integer", "integers"),
    "number": ("number", "numbers"),
    "boolean": ("boolean", "booleans"),
    "object": ("mapping", "mappings"),
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LARGEST_BOUND_SHOWN = 2**31 - 1
"""Larger bounds only guard against overflow."""


def type_and_default(key: Key) -> str:
    """Returns a line such as "**Type:** integer > 0 · **Default:** `256`"."""
    words = _words(key.schema)
    if key.section and (short_key := shorthand_key(key.section)):
        words += f" (a section can be just the value of its `{short_key}`)"
    if key.default is not None and NULL in key.schema.get("anyOf", ()):
        words += ", or `null`"
    parts = [f"**Type:** {words}"]
    if key.required:
        parts.append("**Required**")
    elif default := _default(key.default):
        parts.append(f"**Default:** {default}")
    else:
        parts.append("**Optional**")
    return " · ".join(parts)


def yaml_value(value: Any) -> str:
    """Returns a value as it is written on one line of a pipeline file."""
    value = to_jsonable_python(value)
    if isinstance(value, list):
        return f"[{', '.join(map(yaml_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {yaml_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    is_plain_word = isinstance(value, str) and re.fullmatch(r"[\w-]*[A-Za-z][\w-]*", value)
    return value if is_plain_word else json.dumps(value)


def _default(value: Any) -> str:
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '')}`"
    if isinstance(value, TypedSection):
        return f"`{value.type}`"
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=True)
    if value is None or to_jsonable_python(value) in ([], {}):
        return ""
    return f"`{yaml_value(value)}`"


def _words(schema: Schema, plural: bool = False) -> str:
    if schema.get("pattern") == SIZE["pattern"]:
        return "sizes" if plural else "size (bytes, or with a unit, as in `500MB`)"
    if "anyOf" in schema:
        choices = list(dict.fromkeys(_words(choice, plural) for choice in schema["anyOf"] if choice != NULL))
        return ", or ".join(choices) if " " in choices[0] else series(choices, "or")
    if "enum" in schema or "const" in schema:
        return series((f"`{yaml_value(value)}`" for value in schema.get("enum") or [schema["const"]]), "or")
    if "$ref" in schema:
        return "sections" if plural else "section"
    if schema.get("format") == "date":
        return "dates" if plural else "date (`YYYY-MM-DD`)"
    json_type = schema["type"][0] if isinstance(schema["type"], list) else schema["type"]
    if json_type == "array":
        items, noun = schema["items"], "lists" if plural else "list"
        if isinstance(items, list):
            return f"{noun} of {len(items)} {_words(items[0], plural=True)}"
        return f"{noun} of {_words(items, plural=True)}"
    if json_type == "object" and isinstance(schema.get("additionalProperties"), dict):
        return f"mapping of names to {_words(schema['additionalProperties'], plural=True)}"
    return _NOUNS[json_type][plural] + _range(schema)


def _range(schema: Schema) -> str:
    bounds = {sign: schema[name] for name, sign in _BOUNDS.items() if name in schema}
    bounds = {sign: bound for sign, bound in bounds.items() if bound <= _LARGEST_BOUND_SHOWN}
    if bounds.keys() == {"≥", "≤"}:
        words = f" from {bounds['≥']:,} to {bounds['≤']:,}"
    else:
        words = " and".join(f" {sign} {bound:,}" for sign, bound in bounds.items())
    return f"{words}, a multiple of {schema['multipleOf']}" if "multipleOf" in schema else words
