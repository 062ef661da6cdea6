"""Checks the content of a pipeline file against the JSON Schema that recmill ships."""

import json
from functools import cache

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match

from recmill.schema import SCHEMA_FILE


@cache
def _validator():
    return Draft7Validator(json.loads(SCHEMA_FILE.read_text()))


def schema_errors(content):
    """Returns a line for each place at which an editor would mark the file."""
    errors = [best_match([error]) for error in _validator().iter_errors(content)]
    return [f"{error.json_path}: {error.message}" for error in errors]
