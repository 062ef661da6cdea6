"""Turns the body of POST /recommend into one user's best items, or into an error that names the field at fault."""

from typing import NamedTuple

from pydantic import ValidationError

from features.io.records import extract_fields, group_into_columns
from features.runtime.errors import did_you_mean, excerpt
from features.runtime.value_limit import TooManyValues, limit_values
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import (
    INPUT_ERRORS,
    SEND_NULL,
    RequestError,
    bad_value_error,
    parse_json,
    too_many_values_error,
)
from trainer.server.schemas import RecommendRequest
from trainer.serving.inputs.errors import MissingColumn
from trainer.serving.loading import as_recommender
from trainer.serving.recommender import RecommendOptions
from trainer.serving.scorer import Scorer
from trainer.serving.stored.items import NotARetrievalModel

USAGE = 'Send {"context": {…}, "k": 10, "exclude": […]}, with the user\'s fields in the context.'


class RecommendedItems(NamedTuple):
    """Item ids and their scores, the best first. `reranked` says whether the scores are the ranker's."""

    ids: list[str]
    scores: list[float]
    reranked: bool


def recommend_request(
    scorer: Scorer, ranker: Scorer | None, candidates: int, body: bytes, limits: ServeSpec
) -> RecommendedItems:
    """Answers a request, or raises `RequestError`. `candidates` is how many items the ranker gets by default."""
    try:
        model = as_recommender(scorer)
    except NotARetrievalModel as error:
        raise RequestError(404, str(error)) from None
    request = _parse(body)
    if request.rank and not ranker:
        detail = "This server has no ranker. Start it with --ranker, or set retrieval.ranker."
        raise RequestError(422, detail, field="rank")
    if request.rank is False:
        ranker = None
    options = RecommendOptions(request.k, request.keep_seen, ranker, request.candidates or candidates)
    for name, count in (("k", options.k), ("candidates", options.candidates if ranker else 0)):
        if min(count, len(model.items)) > limits.max_rows:
            detail = f"{name} is {count:,}, and the limit is {limits.max_rows:,} (serve.max_rows)."
            raise RequestError(413, detail, field=name)
    known_columns = model.known_columns(options)
    try:
        with limit_values(limits.max_values):
            _, columns = next(group_into_columns(extract_fields([request.context], known_columns), 1, ()))
            (best,) = model.top_k(columns, [model.item_indices(request.exclude)], options)
    except TooManyValues as error:
        raise too_many_values_error(error, known_columns) from None
    except MissingColumn as missing:
        detail = f'context has no "{missing.name}", which {missing.needed_by} needs. {missing.fix or SEND_NULL}'
        raise RequestError(422, detail, field=missing.name) from None
    except INPUT_ERRORS as error:
        raise bad_value_error(error, "context", None, known_columns) from None
    return RecommendedItems(model.items.ids.take(best.indices).to_pylist(), best.scores.tolist(), ranker is not None)


def _parse(body: bytes) -> RecommendRequest:
    parsed = parse_json(body, USAGE)
    keys = RecommendRequest.model_fields
    if not isinstance(parsed, dict):
        raise RequestError(422, f"The body is not an object. {USAGE}")
    if unknown := [key for key in parsed if key not in keys]:
        raise RequestError(422, f"The body has {excerpt(unknown[0])}. {did_you_mean(unknown[0], keys, 'keys')} {USAGE}")
    try:
        return RecommendRequest.model_validate(parsed)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        problem = error.errors()[0]["msg"].removeprefix("Input ")
        if field == "exclude":
            problem = "should be a list of ids, each text or a whole number"
        raise RequestError(422, f"{field}: {problem}. {USAGE}", field=field) from None
