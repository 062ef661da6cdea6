"""Models of timelines over HTTP, on shards, behind a retriever, and through the daily commands."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import recmill
from features.columns.days import Days
from recmill.api import commands
from tests.support.models import registered_model
from tests.support.project import DAY3, DAY4
from tests.support.servers import http_request
from tests.support.simulated.listens import ROWS, TRACKS, VARIANTS
from tests.trainer.retrieval.test_use import serving
from tests.trainer.timelines.test_models import HOLDOUT, STRANGER, TOMORROW, close, scores, without_loved
from trainer.models.sequential import hstu_layers

CANDIDATES = [{"item": f"t{n}", "genre": f"g{n % 4}", "tags": "a"} for n in range(TRACKS)]
BRINGS = {key: own for key, own in HOLDOUT[50].items() if key not in CANDIDATES[0]}


@pytest.mark.parametrize("context", [without_loved(BRINGS), BRINGS], ids=["stored", "brought"])
@pytest.mark.parametrize("name", ["dlrm_hstu", "ultra"])
def test_a_requests_candidates_take_one_pass_and_get_their_own_scores(name, context, learnt, library, monkeypatch):
    model, masks, real = learnt(name)[1], [], hstu_layers.attention
    alone = np.concatenate([scores(model, [context | own]) for own in CANDIDATES])
    with serving(library, name) as port:
        monkeypatch.setattr(hstu_layers, "attention", lambda *given: masks.append(given[3]) or real(*given))
        for body in ({"context": context, "candidates": CANDIDATES}, {"rows": [context | own for own in CANDIDATES]}):
            close(http_request(port, "/predict", body)[1]["scores"], alone)
        status, refusal = http_request(
            port, "/predict", {"context": BRINGS | {"seen_item": "t1"}, "candidates": CANDIDATES}
        )
    assert (status, refusal["field"]) == (422, "seen_item")
    assert {tuple(mask.candidate_counts.tolist()) for mask in masks} == {(TRACKS,)}
    if name == "ultra" and context is BRINGS:  # two of context, 4 events of each action, and then the last 2 events
        assert [int(mask.lengths) - TRACKS - 2 <= most for mask, most in zip(masks, (8, 8, 2), strict=False)] == [
            True
        ] * 3
        assert (masks[0].window, masks[0].global_tokens, int(masks[2].lengths)) == (3, 4, 2 + 2 + TRACKS)


def test_one_retrieves_and_the_other_ranks(learnt, library):
    (_, retriever), (_, ranker), user = learnt("hstu"), learnt("dlrm_hstu"), BRINGS | {"tags": "a"}
    items = retriever.recommend([user], 30)["items"][0].as_py()
    own = scores(ranker, [user | CANDIDATES[int(item[1:])] for item in items])
    with serving(library, "hstu", "dlrm_hstu") as port:
        served = http_request(port, "/recommend", {"context": user, "k": 5})[1]
    assert served["items"] == [items[n] for n in np.argsort(-own)[:5]]


def test_shards_and_int8_give_the_same_scores(learnt, library, tmp_path):
    whole, rows = learnt("ultra")[1], HOLDOUT[:40]
    stranger = [CANDIDATES[0] | STRANGER]
    commands.export(library.load("name=ultra", *VARIANTS["ultra"], "export.precision=int8"), output=str(tmp_path / "m"))
    plain, sharded = (recmill.load_model(str(tmp_path / "m"), memory=own) for own in (None, [2, 1, 1]))
    for own in (rows, stranger):
        close(scores(sharded, own), scores(plain, own))
        np.testing.assert_allclose(scores(plain, own), scores(whole, own), atol=0.02)


def test_the_gate_refresh_and_scoring_days(listens, learnt):
    settings = VARIANTS["dlrm_hstu"]
    first, pipeline = listens.train(*settings, "tracking.report=true", end=DAY3), listens.load(*settings)
    assert commands.promote(pipeline)["promoted"] and listens.status(*settings)
    commands.refresh(pipeline, Days())
    row = CANDIDATES[0] | without_loved(BRINGS) | {"ts": TOMORROW}
    spans = [
        model.featurize(pq.read_table(listens.write("row.parquet", {k: [own] for k, own in row.items()}))).timelines[
            "loved"
        ]
        for model in (registered_model(listens, first, "test"), learnt("dlrm_hstu")[1])
    ]
    np.testing.assert_array_equal(*(own.log.times[own.event_indices()] for own in spans))

    second = listens.train(*settings)
    assert second["trained_rows"] == ROWS and commands.promote(pipeline, force=True)["promoted"]
    commands.score(pipeline, Days.parse(DAY4))
    scored = pq.read_table(listens.folder / f"store/scores/dt={DAY4}", partitioning=None).sort_by("__row_id")
    close(scored["score"], listens.holdout_scores(second).sort_by("__row_id")["score"])
