"""The bodies of requests and answers, for OpenAPI. `requests` checks them itself, for speed and for its errors."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainer.serving.recommender import Recommender
from trainer.serving.scorer import Scorer

Scored = list[float] | list[list[float]]


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]]


class Candidates(BaseModel):
    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] = Field({}, description="Fields that hold for every candidate that does not have its own.")
    candidates: list[dict[str, Any]]


class Scores(BaseModel):
    scores: Scored = Field(
        description="The first task's, for each row or candidate in order: most often a probability."
    )
    tasks: dict[str, Scored] | None = Field(None, description="Every task's, if the model has several.")
    version: int | None = Field(description="The registered version that gave them. Null for a folder.")
    delta: int | None = Field(None, description="The last of a stream's deltas that it had, if any.")


class Wanted(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    context: dict[str, Any] = Field(description="The user's fields.")
    k: int = Field(10, gt=0)
    exclude: list[str | int] = Field([], description="Ids of items to leave out.")
    keep_seen: bool = Field(False, description="Overrules retrieval.exclude_seen.")
    rank: bool | None = Field(None, description="Whether the ranker orders them. By default it does, if there is one.")
    candidates: int | None = Field(None, gt=0, description="How many the ranker is given.")


class Recommendations(BaseModel):
    items: list[str] = Field(description="Their ids, the best first.")
    scores: list[float]
    version: int | None = Field(description="Of the model that retrieved them. Null for a folder.")
    ranked_by: str | None = Field(description="The model that gave the scores, if that was a ranker.")


class Problem(BaseModel):
    detail: str
    row: int | None = Field(description="The index, from 0, of the first row or candidate at fault.")
    field: str | None


class Health(BaseModel):
    status: Literal["ok", "behind"] = Field(description="It scores in both cases.")
    problem: str | None = Field(description="Why it is behind its alias, its newest state or its newest delta.")
    model: str
    version: int | None
    precision: str
    state: str = Field(description="The day of its side tables and point-in-time state.")
    tasks: list[str]
    needs: list[str] = Field(description="The fields that every row must have.")
    accepts: list[str] = Field(description="The fields that a row may bring, and are otherwise looked up.")
    items: int | None = Field(None, description="How many a retrieval model has.")
    context_needs: list[str] | None = Field(None, description="The fields that it needs for /recommend.")
    ranker: str | None = None
    delta: int | None = Field(None, description="The last of a stream's deltas that has been applied.")
    learnt_until: datetime | None = Field(None, description="The event time that this delta had reached.")


REFUSALS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    408: "The body did not arrive within serve.timeout_seconds.",
    413: "The request is past serve.max_body, serve.max_rows or serve.max_values.",
    422: "A row or a field cannot be used.",
    429: "serve.max_requests are waiting or being scored already.",
    503: "The request waited for longer than serve.timeout_seconds.",
}


def request_bodies(model: Scorer) -> dict[str, dict[str, Any]]:
    """By route."""
    rows = {"oneOf": [Rows.model_json_schema(), Candidates.model_json_schema()]}
    context = dict.fromkeys(model.user_needs() if isinstance(model, Recommender) else ())
    return {
        "/predict": _body(rows, {"rows": [dict.fromkeys(model.inputs.needs())]}),
        "/recommend": _body(Wanted.model_json_schema(), {"context": context, "k": 10}),
    }


def _body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}
