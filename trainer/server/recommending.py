"""From the body of a request to /recommend to its answer."""

import codecs

from pydantic import ValidationError
from pydantic_core import from_json

from features.io.records import extract_fields, group_into_columns
from features.runtime.errors import did_you_mean, excerpt
from features.runtime.value_limit import TooManyValues, limit_values
from trainer.config.sections.serving import ServeSpec
from trainer.server.requests import FAULTS, SEND_NULL, Refusal, refusal_for, too_large
from trainer.server.schemas import Wanted
from trainer.serving.inputs import MissingColumn
from trainer.serving.items import ranks_only
from trainer.serving.recommender import Recommender, RecommendOptions
from trainer.serving.scorer import Scorer

FORM = 'Send {"context": {…}, "k": 10, "exclude": […]}, with the user\'s fields in the context.'


def recommend_request(
    model: Scorer, ranker: Scorer | None, candidates: int, body: bytes, limits: ServeSpec
) -> tuple[list[str], list[float], bool]:
    """The items, their scores, and whether those are the ranker's."""
    if not isinstance(model, Recommender):
        raise Refusal(404, str(ranks_only(model.export)))
    asked = _parsed(body)
    if asked.rank and not ranker:
        raise Refusal(422, "This server has no ranker. Start it with --ranker, or set retrieval.ranker.", None, "rank")
    wish = RecommendOptions(
        asked.k, asked.keep_seen, None if asked.rank is False else ranker, asked.candidates or candidates
    )
    for name, count in (("k", wish.k), ("candidates", wish.candidates if wish.ranker else 0)):
        if min(count, len(model.items)) > limits.max_rows:
            raise Refusal(
                413, f"{name} is {count:,}, and the limit is {limits.max_rows:,} (serve.max_rows).", None, name
            )
    wanted = model.wanted(wish)
    try:
        with limit_values(limits.max_values):
            columns = next(group_into_columns(extract_fields([asked.context], wanted), 1, ()))[1]
            ((places, scores),) = model.of_columns(columns, [model.places_of_values(asked.exclude)], wish)
    except TooManyValues as error:
        raise too_large(error, wanted) from None
    except MissingColumn as missing:
        detail = f'context has no "{missing.name}", which {missing.user} needs. {missing.fix or SEND_NULL}'
        raise Refusal(422, detail, None, missing.name) from None
    except FAULTS as error:
        raise refusal_for(error, "context", None, wanted) from None
    return model.items.ids.take(places).to_pylist(), scores.tolist(), wish.ranker is not None


def _parsed(body: bytes) -> Wanted:
    try:
        given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}. {FORM}") from None
    if not isinstance(given, dict):
        raise Refusal(422, f"The body is not an object. {FORM}")
    for key in (key for key in given if key not in Wanted.model_fields):
        raise Refusal(422, f"The body has {excerpt(key)}. {did_you_mean(key, Wanted.model_fields, 'keys')} {FORM}")
    try:
        return Wanted.model_validate(given)
    except ValidationError as error:
        field, problem = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"].removeprefix("Input ")
        problem = "should be a list of ids, each text or a whole number" if field == "exclude" else problem
        raise Refusal(422, f"{field}: {problem}. {FORM}", None, field) from None
