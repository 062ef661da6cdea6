"""From a request's body to scores, or to a refusal that names the row and the field."""

import codecs
import difflib
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from features.io.records import ABSENT, extract_fields, group_into_columns
from features.runtime.errors import BadValues, RecmillError, excerpt
from features.runtime.value_limit import TooManyValues, check_value_count, limit_values
from trainer.config.sections.serving import ServeSpec
from trainer.serving.inputs import BadContext, Columns, MissingColumn
from trainer.serving.scorer import Scorer
from trainer.serving.shortcut import Shortcut

FORMS = 'Send {"rows": [{…}, …]}, or {"context": {…}, "candidates": [{…}, …]}.'
SEND_NULL = "Send null for a missing value."
FAULTS = (RecmillError, pa.ArrowException)


class Refusal(Exception):
    def __init__(self, status: int, detail: str, row: int | None = None, field: str | None = None) -> None:
        super().__init__(detail)
        self.status, self.content = status, {"detail": detail, "row": row, "field": field}


def score_request(scorer: Scorer, shortcut: Shortcut | None, body: bytes, limits: ServeSpec) -> dict[str, np.ndarray]:
    """Each task's scores, the main one's first."""
    part, rows, context = _parsed(body, limits.max_rows)
    wanted = scorer.inputs.wanted
    try:
        fields, shared = extract_fields(rows, wanted), extract_fields([context], wanted)
        with limit_values(limits.max_values):
            _spread(shared, fields)
        with suppress(*FAULTS), limit_values(limits.max_values):
            if shortcut and rows and (examples := shortcut.examples(fields, len(rows), shared)):
                return scorer.tasks.scores(scorer.outputs(examples))
        once: Columns = next(group_into_columns(shared, 1, ()))[1]
    except TooManyValues as error:
        raise too_large(error, wanted) from None
    except RecmillError as error:
        raise refusal_for(error, "context" if isinstance(error, BadValues) else part, None, wanted) from None

    def score(own: dict[str, list[Any]], count: int) -> np.ndarray:
        # Every field counts as optional here, so that a row that lacks a needed one is refused, whatever others have.
        with limit_values(limits.max_values):
            return scorer.of_records(own, count, once, wanted)

    try:
        return scorer.tasks.scores(score(fields, len(rows)))
    except TooManyValues as error:
        raise too_large(error, wanted) from None
    except BadContext as error:
        raise refusal_for(error.cause, "context", None, wanted) from None
    except FAULTS as error:
        fault: Exception
        if isinstance(error, BadValues):
            row, fault = int(error.rows[0]), error
        else:
            row, fault = _first_at_fault(
                lambda own: score({k: v[own] for k, v in fields.items()}, len(rows[own])), len(rows), error
            )
        field = _field(fault, wanted)
        if field in once or (field in context and field not in rows[row]):
            raise refusal_for(fault, "context", None, wanted) from None
        if isinstance(fault, MissingColumn):
            strangers = [key for key in (*rows[row], *context) if key not in wanted][:100]
            close = difflib.get_close_matches(fault.name, strangers, 1)
            detail = f'{part}[{row}] has no "{fault.name}", which {fault.user} needs. '
            detail += f"Is {excerpt(close[0])} a slip for it?" if close else fault.fix or SEND_NULL
            raise Refusal(422, detail, row, fault.name) from None
        raise refusal_for(fault, f"{part}[{row}]", row, wanted) from None


def _spread(shared: dict[str, list[Any]], fields: dict[str, list[Any]]) -> None:
    """A candidate's own value outranks the context's, which then goes to each of the others."""
    for name in [name for name in shared if name in fields]:
        (common,) = shared.pop(name)
        check_value_count(len(to_json(common)) * len(fields[name]) // 8, f"column {name}")
        fields[name] = [common if value is ABSENT else value for value in fields[name]]


def too_large(error: TooManyValues, known: list[str]) -> Refusal:
    return Refusal(413, f"{error} Send fewer rows at a time.", None, _field(error, known))


def _parsed(body: bytes, most: int) -> tuple[str, list[dict[str, Any]], dict[str, Any]]:
    """This parser keeps integers of any size exact."""
    try:
        given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}. {FORMS}") from None
    if not isinstance(given, dict) or given.keys() not in ({"rows"}, {"candidates"}, {"context", "candidates"}):
        keys = ", ".join(map(excerpt, list(given)[:5])) if isinstance(given, dict) else ""
        raise Refusal(422, f"The body has {keys or 'no keys'}. {FORMS}")
    part = "rows" if "rows" in given else "candidates"
    rows, context = given[part], given.get("context", {})
    if not isinstance(rows, list) or not isinstance(context, dict):
        raise Refusal(
            422, f"{'context is not an object' if isinstance(rows, list) else f'{part} is not a list'}. {FORMS}"
        )
    if len(rows) > most:
        raise Refusal(413, f"There are {len(rows):,} {part}, and the limit is {most:,} (serve.max_rows).")
    if set(map(type, rows)) - {dict}:
        row = next(number for number, each in enumerate(rows) if not isinstance(each, dict))
        raise Refusal(422, f"{part}[{row}] is not an object. {FORMS}", row)
    return part, rows, context


def _first_at_fault(score: Callable[[slice], object], rows: int, error: Exception) -> tuple[int, Exception]:
    """Halving finds the row for an error that names none."""
    start, stop = 0, rows
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            score(slice(start, middle))
            start = middle
        except FAULTS:
            stop = middle
    try:
        score(slice(start, stop))
    except FAULTS as own:
        return start, own
    return start, error


def _field(error: Exception, known: list[str]) -> str | None:
    if isinstance(error, MissingColumn):
        return error.name
    return next((name for name in known if re.match(rf"(column|feature) {re.escape(name)}[: ]", str(error))), None)


def refusal_for(error: Exception, place: str, row: int | None, known: list[str]) -> Refusal:
    detail = error.describe(place) if isinstance(error, BadValues) else f"{place}: {error}"
    return Refusal(422, detail, row, _field(error, known))
