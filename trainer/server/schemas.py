"""The bodies of requests and answers, for OpenAPI. `requests` checks them itself, for speed and for its errors."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainer.serving.inputs import Inputs


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]]


class Candidates(BaseModel):
    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] = Field({}, description="Fields that hold for every candidate that does not have its own.")
    candidates: list[dict[str, Any]]


class Scores(BaseModel):
    scores: list[float] = Field(description="A probability for each row or candidate, in order.")
    version: int | None = Field(description="The registered version that gave them. Null for a folder.")


class Problem(BaseModel):
    detail: str
    row: int | None = Field(description="The index, from 0, of the first row or candidate at fault.")
    field: str | None


class Health(BaseModel):
    status: Literal["ok", "behind"] = Field(description="It scores in both cases.")
    problem: str | None = Field(description="Why it is behind its alias.")
    model: str
    version: int | None
    precision: str
    state: str = Field(description="The day of its side tables and point-in-time state.")
    needs: list[str] = Field(description="The fields that every row must have.")
    accepts: list[str] = Field(description="The fields that a row may bring, and are otherwise looked up.")


REFUSALS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    408: "The body did not arrive within serve.timeout_seconds.",
    413: "The request is past serve.max_body, serve.max_rows or serve.max_values.",
    422: "A row or a field cannot be used.",
    429: "serve.max_requests are under way already.",
    503: "The request waited for longer than serve.timeout_seconds.",
}


def request_body(inputs: Inputs) -> dict[str, Any]:
    schema = {"oneOf": [Rows.model_json_schema(), Candidates.model_json_schema()]}
    example = {"rows": [dict.fromkeys(inputs.needs())]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}
