"""The models of timelines from events to scores. The oracle is rows that bring their own events, one at a time."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.support.project import MIDNIGHT
from tests.support.simulated.listen_requests import (
    HOLDOUT,
    PLAYS,
    STRANGER,
    TOMORROW,
    assert_close,
    scores,
    without_loved,
)
from tests.support.simulated.listens import TRACKS, VARIANTS, with_timelines

every_variant = pytest.mark.parametrize("name", VARIANTS)


@pytest.mark.parametrize("name", ["dlrm_hstu", "ultra"])
def test_the_ranker_learns_what_only_the_last_event_tells_and_serves_what_it_judged(name, learnt, library):
    result, model = learnt(name)
    assert result["metrics"]["auc/keen"] > 0.75 and result["metrics"]["auc/loud"] > 0.9
    holdout, served = library.holdout_scores(result), model.predict(HOLDOUT)
    for column in ("score_keen", "score_loud"):
        assert_close(served[column], holdout[column])
    assert library.evaluate(f"name={name}", *VARIANTS[name])["metrics"] == pytest.approx(
        {key: value for key, value in result["metrics"].items() if value is not None}, abs=1e-4
    )


@pytest.mark.parametrize("name", ["hstu", "sasrec"])
def test_a_next_item_model_learns_the_order_and_serves_what_it_judged(name, learnt, library):
    (result, model), firsts = learnt(name), {}
    for number, row in enumerate(row for row in HOLDOUT if row["item"]):
        firsts.setdefault(row["user"] if row["user"] is not None else f"nobody {number}", row)
    served = model.recommend(list(firsts.values()), 3)["items"].to_pylist()
    assert sorted(served) == sorted(library.holdout_scores(result)["items"].to_pylist())

    rows = [row for row in HOLDOUT if row["seen_item"] and row["seen_item"][-1]]
    following = [f"t{(int(row['seen_item'][-1][1:]) + 1) % TRACKS}" for row in rows]
    assert (
        np.mean(
            [items == [n] for items, n in zip(model.recommend(rows, 1)["items"].to_pylist(), following, strict=True)]
        )
        > 0.6
    )
    assert len(model.recommend([STRANGER], 10**6)["items"][0]) == TRACKS


@every_variant
def test_a_score_does_not_change_with_its_batch_mates_or_the_other_candidates(name, learnt):
    model, rows = learnt(name)[1], HOLDOUT[::45]
    candidates = [row | {"item": f"t{n}", "genre": f"g{n % 4}"} for row in rows[:3] for n in range(6)]
    candidates += [candidates[0] | {"volume": 0.5}, candidates[0] | {"user": 29}, candidates[0] | {"ts": TOMORROW}]
    alone = np.concatenate([scores(model, [row]) for row in rows + candidates])
    assert len(np.unique(alone.round(6))) > len(rows + candidates) - 3
    assert_close(scores(model, rows + candidates), alone)
    assert_close(scores(model, (rows + candidates)[::-1])[::-1], alone)


@every_variant
def test_a_score_does_not_change_with_later_events(name, learnt):
    model, rows = learnt(name)[1], [row for row in HOLDOUT[100:400:15] if row["user"] is not None]
    ends = {row["user"]: row for row in HOLDOUT}
    rows = [row for row in rows if row["ts"] not in ends[row["user"]]["seen_time"][len(row["seen_time"]) + 1 :]]
    # Each row's own event is left out, and those after it are brought too.
    later = [
        row | {key: row[key] + entry[len(row[key]) + 1 :] for key, entry in ends[row["user"]].items() if "seen_" in key}
        for row in rows
    ]
    assert len(rows) > 10 and all(entry["seen_time"][-1] > entry["ts"] for entry in later)
    assert_close(scores(model, later), scores(model, rows))


@every_variant
def test_the_events_that_travel_with_a_model_are_those_of_the_store(name, learnt):
    model = learnt(name)[1]
    rows = [PLAYS[0] | {"user": user, "item": "t3", "ts": TOMORROW + 5000} for user in (7, 30, "a stranger", None)]
    brought = [with_timelines([*PLAYS, row], len(PLAYS))[0] for row in rows]
    with pytest.raises(RecmillError, match="refresh: event.*Bring seen_time, seen_item"):
        model.predict(rows)
    rows = list(map(without_loved, brought))
    assert_close(scores(model, rows), scores(model, brought))
    assert_close(scores(model, [rows[0] | {"ts": None}]), scores(model, [brought[0] | {"ts": TOMORROW}]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seen_item": ["t1"]}, "column seen_item: 1 of 2 lists differ in length from seen_time"),
        ({"seen_time": [MIDNIGHT + 9, MIDNIGHT]}, "go backwards"),
        ({"seen_time": [None, MIDNIGHT]}, "needs its time"),
        ({"seen_action": [0, 7]}, "whole numbers from 0 to 1"),
    ],
)
def test_faulty_events_are_refused(change, message, learnt):
    row = {key: value[:2] if isinstance(value, list) else value for key, value in HOLDOUT[5].items()}
    with pytest.raises(RecmillError, match=message):
        learnt("dlrm_hstu")[1].predict([row, row | change])
    with pytest.raises(RecmillError, match='no column "seen_time"'):
        learnt("dlrm_hstu")[1].predict([{key: value for key, value in row.items() if key != "seen_time"}])
