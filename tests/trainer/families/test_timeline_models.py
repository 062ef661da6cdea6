"""The timeline models, from events to scores. The oracle scores rows that supply their own timelines, one by one."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1_START
from tests.support.simulated.listen_requests import (
    HOLDOUT_REQUESTS,
    PLAYS,
    TOMORROW,
    UNKNOWN_USER,
    assert_close,
    scores,
    without_loved_timeline,
)
from tests.support.simulated.listens import TRACK_COUNT, VARIANTS, with_timelines

every_variant = pytest.mark.parametrize("name", VARIANTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dlrm_hstu", "ultra"])
def test_the_ranker_learns_from_the_last_event_and_serves_its_holdout_scores(
    name, train_on_listens, listens_with_models
):
    result, model = train_on_listens(name)
    assert result["metrics"]["auc/keen"] > 0.75 and result["metrics"]["auc/loud"] > 0.9
    holdout = listens_with_models.holdout_scores(result)
    served = model.predict(HOLDOUT_REQUESTS)
    for column in ("score_keen", "score_loud"):
        assert_close(served[column], holdout[column])
    assert listens_with_models.evaluate(f"name={name}", *VARIANTS[name])["metrics"] == pytest.approx(
        {key: value for key, value in result["metrics"].items() if value is not None}, abs=1e-4
    )


@pytest.mark.parametrize("name", ["hstu", "sasrec"])
def test_a_next_item_model_learns_the_order_and_serves_its_holdout_results(name, train_on_listens, listens_with_models):
    result, model = train_on_listens(name)
    firsts = {}
    for number, row in enumerate(row for row in HOLDOUT_REQUESTS if row["item"]):
        firsts.setdefault(row["user"] if row["user"] is not None else f"nobody {number}", row)
    served = model.recommend(list(firsts.values()), 3)["items"].to_pylist()
    assert sorted(served) == sorted(listens_with_models.holdout_scores(result)["items"].to_pylist())

    rows = [row for row in HOLDOUT_REQUESTS if row["seen_item"] and row["seen_item"][-1]]
    following = [f"t{(int(row['seen_item'][-1][1:]) + 1) % TRACK_COUNT}" for row in rows]
    assert (
        np.mean(
            [items == [n] for items, n in zip(model.recommend(rows, 1)["items"].to_pylist(), following, strict=True)]
        )
        > 0.6
    )
    assert len(model.recommend([UNKNOWN_USER], 10**6)["items"][0]) == TRACK_COUNT


@pytest.mark.slow
@every_variant
def test_a_score_does_not_change_with_its_batch_mates_or_the_other_candidates(name, train_on_listens):
    model = train_on_listens(name)[1]
    rows = HOLDOUT_REQUESTS[::45]
    candidates = [row | {"item": f"t{n}", "genre": f"g{n % 4}"} for row in rows[:3] for n in range(6)]
    candidates += [candidates[0] | {"volume": 0.5}, candidates[0] | {"user": 29}, candidates[0] | {"ts": TOMORROW}]
    alone = np.concatenate([scores(model, [row]) for row in rows + candidates])
    assert len(np.unique(alone.round(6))) > len(rows + candidates) - 3
    assert_close(scores(model, rows + candidates), alone)
    assert_close(scores(model, (rows + candidates)[::-1])[::-1], alone)


@every_variant
def test_a_score_does_not_change_with_later_events(name, train_on_listens):
    model = train_on_listens(name)[1]
    rows = [row for row in HOLDOUT_REQUESTS[100:400:15] if row["user"] is not None]
    last_request_by_user = {row["user"]: row for row in HOLDOUT_REQUESTS}
    rows = [
        row
        for row in rows
        if row["ts"] not in last_request_by_user[row["user"]]["seen_time"][len(row["seen_time"]) + 1 :]
    ]
    # Each row's timeline gets the user's later events too, but not the row's own event.
    rows_with_future_events = [
        row
        | {
            key: row[key] + entry[len(row[key]) + 1 :]
            for key, entry in last_request_by_user[row["user"]].items()
            if "seen_" in key
        }
        for row in rows
    ]
    assert len(rows) > 10 and all(entry["seen_time"][-1] > entry["ts"] for entry in rows_with_future_events)
    assert_close(scores(model, rows_with_future_events), scores(model, rows))


@every_variant
def test_the_timelines_in_an_export_equal_those_that_a_request_would_supply(name, train_on_listens):
    model = train_on_listens(name)[1]
    rows = [PLAYS[0] | {"user": user, "item": "t3", "ts": TOMORROW + 5000} for user in (7, 30, "a stranger", None)]
    rows_with_timelines = [with_timelines([*PLAYS, row], len(PLAYS))[0] for row in rows]
    with pytest.raises(RecmillError, match="refresh: event.*Bring seen_time, seen_item"):
        model.predict(rows)
    rows = list(map(without_loved_timeline, rows_with_timelines))
    assert_close(scores(model, rows), scores(model, rows_with_timelines))
    assert_close(scores(model, [rows[0] | {"ts": None}]), scores(model, [rows_with_timelines[0] | {"ts": TOMORROW}]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seen_item": ["t1"]}, "column seen_item: 1 of 2 lists differ in length from seen_time"),
        ({"seen_time": [DAY1_START + 9, DAY1_START]}, "go backwards"),
        ({"seen_time": [None, DAY1_START]}, "needs its time"),
        ({"seen_action": [0, 7]}, "whole numbers from 0 to 1"),
    ],
)
def test_faulty_events_are_refused(change, message, train_on_listens):
    row = {key: value[:2] if isinstance(value, list) else value for key, value in HOLDOUT_REQUESTS[5].items()}
    with pytest.raises(RecmillError, match=message):
        train_on_listens("dlrm_hstu")[1].predict([row, row | change])
    with pytest.raises(RecmillError, match='no column "seen_time"'):
        train_on_listens("dlrm_hstu")[1].predict([{key: value for key, value in row.items() if key != "seen_time"}])
