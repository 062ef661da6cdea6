"""The server's error responses. A bad body or a bad value becomes a response that names the row and the field."""

import codecs
import re
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from features.runtime.errors import BadValues, RecmillError
from features.runtime.value_limit import TooManyValues
from trainer.serving.inputs.errors import MissingColumn

SEND_NULL = "Send null for a missing value."
INPUT_ERRORS = (RecmillError, pa.ArrowException)
"""What scoring raises when a request's values are at fault."""


class RequestError(Exception):
    """Ends a request with the HTTP `status`, and `content` as its JSON body."""

    def __init__(self, status: int, detail: str, row: int | None = None, field: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.content = {"detail": detail, "row": row, "field": field}


def parse_json(body: bytes, usage: str) -> Any:
    """Parses a body, and keeps integers of any size exact. If it is not JSON, the 400 ends with `usage`."""
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(400, f"The body is not JSON in UTF-8: {error}. {usage}") from None


def field_at_fault(error: Exception, field_names: list[str]) -> str | None:
    """Returns the field that an error is about: a missing column, or a name that the message begins with."""
    if isinstance(error, MissingColumn):
        return error.name
    return next(
        (name for name in field_names if re.match(rf"(column|feature) {re.escape(name)}[: ]", str(error))), None
    )


def bad_value_error(error: Exception, location: str, row: int | None, field_names: list[str]) -> RequestError:
    """The 422 for an error at `location` in the body, such as `rows[3]` or `context`."""
    detail = error.describe(location) if isinstance(error, BadValues) else f"{location}: {error}"
    return RequestError(422, detail, row, field_at_fault(error, field_names))


def too_many_values_error(error: TooManyValues, field_names: list[str]) -> RequestError:
    """The 413 for a request that is past `serve.max_values`."""
    return RequestError(413, f"{error} Send fewer rows at a time.", None, field_at_fault(error, field_names))
