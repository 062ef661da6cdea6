"""Turns the body of POST /predict into scores, or into an error that names the row and the field at fault."""

import difflib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from features.io.records import ABSENT, extract_fields, group_into_columns
from features.runtime.errors import BadValues, RecmillError, excerpt
from features.runtime.value_limit import TooManyValues, check_value_count, limit_values
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import (
    INPUT_ERRORS,
    SEND_NULL,
    RequestError,
    bad_value_error,
    field_at_fault,
    parse_json,
    too_many_values_error,
)
from trainer.serving.inputs.errors import BadContext, MissingColumn
from trainer.serving.inputs.fast_path import FastPath
from trainer.serving.scorer import Scorer

USAGE = 'Send {"rows": [{…}, …]}, or {"context": {…}, "candidates": [{…}, …]}.'


class _PredictBody(NamedTuple):
    rows_key: str
    """Either "rows" or "candidates"."""
    rows: list[dict[str, Any]]
    context: dict[str, Any]


def score_request(scorer: Scorer, fast_path: FastPath | None, body: bytes, limits: ServeSpec) -> dict[str, np.ndarray]:
    """Returns each task's scores, the main task's first. Raises `RequestError` if the request is at fault."""
    request, known = _parse(body, limits.max_rows), scorer.inputs.known_columns
    rows = request.rows
    try:
        fields, context_fields = extract_fields(rows, known), extract_fields([request.context], known)
        with limit_values(limits.max_values):
            _move_overridden_to_rows(context_fields, fields)
        with suppress(*INPUT_ERRORS), limit_values(limits.max_values):  # the featurizer meets any error again
            if fast_path and rows and (batch := fast_path.featurize(fields, len(rows), context_fields)):
                return scorer.tasks.scores(scorer.outputs(batch))
        _, context = next(group_into_columns(context_fields, 1, ()))
    except TooManyValues as error:
        raise too_many_values_error(error, known) from None
    except RecmillError as error:
        location = "context" if isinstance(error, BadValues) else request.rows_key
        raise bad_value_error(error, location, None, known) from None

    def score(part: slice) -> np.ndarray:
        # Every field counts as optional here, so that a row that lacks a needed one is refused, whatever others have.
        with limit_values(limits.max_values):
            part_fields = {name: values[part] for name, values in fields.items()}
            return scorer.outputs_for_fields(part_fields, len(rows[part]), context, known)

    try:
        return scorer.tasks.scores(score(slice(None)))
    except TooManyValues as error:
        raise too_many_values_error(error, known) from None
    except BadContext as error:
        raise bad_value_error(error.cause, "context", None, known) from None
    except INPUT_ERRORS as error:
        row, cause = _first_bad_row(score, len(rows), error)
        field = field_at_fault(cause, known)
        if field in context or (field in request.context and field not in rows[row]):
            raise bad_value_error(cause, "context", None, known) from None
        if isinstance(cause, MissingColumn):
            raise _missing_field_error(cause, request, row, known) from None
        raise bad_value_error(cause, f"{request.rows_key}[{row}]", row, known) from None


def _parse(body: bytes, max_rows: int) -> _PredictBody:
    parsed = parse_json(body, USAGE)
    if not isinstance(parsed, dict) or parsed.keys() not in ({"rows"}, {"candidates"}, {"context", "candidates"}):
        keys = ", ".join(map(excerpt, list(parsed)[:5])) if isinstance(parsed, dict) else ""
        raise RequestError(422, f"The body has {keys or 'no keys'}. {USAGE}")
    rows_key = "rows" if "rows" in parsed else "candidates"
    rows, context = parsed[rows_key], parsed.get("context", {})
    if not isinstance(rows, list):
        raise RequestError(422, f"{rows_key} is not a list. {USAGE}")
    if not isinstance(context, dict):
        raise RequestError(422, f"context is not an object. {USAGE}")
    if len(rows) > max_rows:
        raise RequestError(413, f"There are {len(rows):,} {rows_key}, and the limit is {max_rows:,} (serve.max_rows).")
    if set(map(type, rows)) - {dict}:
        number = next(number for number, row in enumerate(rows) if not isinstance(row, dict))
        raise RequestError(422, f"{rows_key}[{number}] is not an object. {USAGE}", number)
    return _PredictBody(rows_key, rows, context)


def _move_overridden_to_rows(context: dict[str, list[Any]], fields: dict[str, list[Any]]) -> None:
    """A candidate's value overrides the context's. Such a field leaves the context, and fills the other candidates."""
    for name in [name for name in context if name in fields]:
        (default,) = context.pop(name)
        check_value_count(len(to_json(default)) * len(fields[name]) // 8, f"column {name}")
        fields[name] = [default if value is ABSENT else value for value in fields[name]]


def _first_bad_row(score: Callable[[slice], object], rows: int, error: Exception) -> tuple[int, Exception]:
    """Returns the first row at fault, and its error. If `error` names no rows, the row is found by bisection."""
    if isinstance(error, BadValues):
        return int(error.rows[0]), error
    start, stop = 0, rows
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            score(slice(start, middle))
            start = middle
        except INPUT_ERRORS:
            stop = middle
    try:
        score(slice(start, stop))
    except INPUT_ERRORS as row_error:
        return start, row_error
    return start, error


def _missing_field_error(missing: MissingColumn, request: _PredictBody, row: int, known: list[str]) -> RequestError:
    unknown_keys = [key for key in (*request.rows[row], *request.context) if key not in known][:100]
    similar = difflib.get_close_matches(missing.name, unknown_keys, 1)
    fix = f"Is {excerpt(similar[0])} a slip for it?" if similar else missing.fix or SEND_NULL
    detail = f'{request.rows_key}[{row}] has no "{missing.name}", which {missing.needed_by} needs. {fix}'
    return RequestError(422, detail, row, missing.name)
