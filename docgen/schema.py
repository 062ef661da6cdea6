"""Assembles the pipeline file's JSON Schema.

It covers keys, types and ranges. Rules that involve several keys are left to the models' validators.
"""

from collections.abc import Iterable

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from docgen.inventory import Variant, feature_types, model_types, top_level_keys
from docgen.keys import Key, SectionClass, class_docstring, keys_of
from docgen.value_schemas import NULL, TEXT, Schema, any_of, list_of, reference, shorthand_key
from features.config.features_from import ALLOWED_DATA_SECTIONS
from features.config.pipeline_file import DATA_SECTIONS
from features.operators.base import Feature
from features.runtime.sections import TypedSection
from recmill.schema import SCHEMA_ID
from trainer.config.sections.model import ModelSpec
from trainer.models.custom_model import CustomModel

_USER_CLASS: Schema = {"type": "string", "pattern": r"\.[pP][yY]:\w+$"}


def pipeline_schema() -> Schema:
    """Returns the whole schema."""
    definitions = _Definitions()
    keys = {key.name: key for key in top_level_keys()}
    properties = {
        name: definitions.described(key, key.schema if key.required else any_of(key.schema, NULL))
        for name, key in keys.items()
    }
    properties["features"] = {"description": keys["features"].description}
    builds_features = {
        "required": ["source", "features"],
        "properties": {"features": keys["features"].schema},
    }
    reads_features = {
        "properties": {name: NULL for name in DATA_SECTIONS if name not in ALLOWED_DATA_SECTIONS}
        | {"features": any_of(list_of(TEXT), NULL)}
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": SCHEMA_ID,
        "$comment": "Generated from recmill's source. `recmill schema` prints it.",
        "title": "recmill pipeline file",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "required": ["name", "model"],
        "if": {"required": ["features_from"], "properties": {"features_from": {"type": "string"}}},
        "then": reads_features,
        "else": builds_features,
        "definitions": dict(sorted(definitions.schemas.items())),
    }


class _Definitions:
    """Collects the definition of each section when a key first refers to it."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self._classes: dict[str, SectionClass] = {}

    def described(self, key: Key, schema: Schema) -> Schema:
        """Returns a value's schema with the key's description and default."""
        if key.section:
            self._define(key.section)
        if "$ref" in schema:  # draft 7 ignores the keywords beside a reference
            schema = {"allOf": [schema]}
        described = {"description": key.description} | schema
        if key.default is not None and not isinstance(key.default, BaseModel):
            described["default"] = to_jsonable_python(key.default)
        return described

    def _define(self, section: SectionClass) -> None:
        name = section.__name__
        if self._classes.setdefault(name, section) is not section:
            raise TypeError(f"Two sections have the class name {name}. Rename one.")
        if name in self.schemas:
            return
        if section is Feature:
            self.schemas[name] = self._feature()
        elif section is ModelSpec:
            self.schemas[name] = self._model()
        else:
            self.schemas[name] = self._section(section)

    def _section(self, section: SectionClass) -> Schema:
        keys = keys_of(section)
        schema = _mapping(keys, {key.name: self.described(key, key.schema) for key in keys})
        if issubclass(section, TypedSection):
            schema["allOf"] = [
                _if_type({"const": name}, {"propertyNames": {"enum": ["type", *section.common_keys, *names]}})
                for name, names in section.keys_by_type.items()
            ]
        if short_key := shorthand_key(section):
            schema = any_of(next(key.schema for key in keys if key.name == short_key), schema)
        return {"description": class_docstring(section)} | schema

    def _feature(self) -> Schema:
        variants = feature_types()
        cases = [_if_type({"const": variant.name}, self._variant(variant.keys)) for variant in variants]
        return _typed(Feature, _type_names(variants), cases)

    def _model(self) -> Schema:
        variants, common_keys = model_types(), keys_of(ModelSpec)
        cases = [_if_type({"const": variant.name}, self._variant(common_keys + variant.keys)) for variant in variants]
        user_model = self._variant(common_keys + keys_of(CustomModel.Config)) | {"additionalProperties": True}
        return _typed(ModelSpec, [*_type_names(variants), _USER_CLASS], [*cases, _if_type(_USER_CLASS, user_model)])

    def _variant(self, keys: tuple[Key, ...]) -> Schema:
        """Types share most of their keys, so each key is a definition, named after the class that declares it."""
        properties = {}
        for key in keys:
            assert key.owner
            name = f"{key.owner.__qualname__}.{key.name}"
            self.schemas[name] = self.described(key, key.schema)
            properties[key.name] = reference(name)
        return _mapping(keys, properties)


def _mapping(keys: Iterable[Key], properties: dict[str, Schema]) -> Schema:
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if required := [key.name for key in keys if key.required]:
        schema["required"] = required
    return schema


def _if_type(type_schema: Schema, then: Schema) -> Schema:
    return {"if": {"type": "object", "required": ["type"], "properties": {"type": type_schema}}, "then": then}


def _type_names(variants: list[Variant]) -> list[Schema]:
    return [{"const": variant.name, "description": variant.description.partition("\n\n")[0]} for variant in variants]


def _typed(section: SectionClass, type_names: list[Schema], cases: list[Schema]) -> Schema:
    description = next(key.description for key in keys_of(section) if key.name == "type")
    type_schema = {"description": description, "anyOf": type_names}
    return {"type": "object", "required": ["type"], "properties": {"type": type_schema}, "allOf": cases}
