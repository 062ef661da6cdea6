"""The models of timelines from events to scores. The oracle is rows that bring their own events, one at a time."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, interrupted_before_step, read_checkpoint
from tests.support.models import registered_model
from tests.support.project import DAY2, DAY3, MIDNIGHT
from tests.support.simulated.listens import ROWS, TRACKS, VARIANTS, plays, with_timelines
from tests.trainer.test_ranks import SGD

PLAYS = plays()
HOLDOUT = with_timelines(PLAYS, 3 * ROWS)
TOMORROW = MIDNIGHT + 4 * 86_400
STRANGER = {"user": "a stranger", "volume": 0} | {key: [] for key in HOLDOUT[0] if key.startswith("seen_")}
every_variant = pytest.mark.parametrize("name", VARIANTS)


def scores(model, rows):
    return model.predict(rows)["score"].to_numpy()


def without_loved(row):
    """That timeline is daily, so the model can look it up. A request must bring `seen`."""
    return {key: value for key, value in row.items() if not key.startswith("loved_")}


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("name", ["dlrm_hstu", "ultra"])
def test_the_ranker_learns_what_only_the_last_event_tells_and_serves_what_it_judged(name, learnt, library):
    result, model = learnt(name)
    assert result["metrics"]["auc/keen"] > 0.75 and result["metrics"]["auc/loud"] > 0.9
    judged, served = library.holdout_scores(result), model.predict(HOLDOUT)
    for column in ("score_keen", "score_loud"):
        close(served[column], judged[column])
    assert library.evaluate(f"name={name}", *VARIANTS[name])["metrics"] == pytest.approx(
        {key: own for key, own in result["metrics"].items() if own is not None}, abs=1e-4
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
        np.mean([own == [n] for own, n in zip(model.recommend(rows, 1)["items"].to_pylist(), following, strict=True)])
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
    close(scores(model, rows + candidates), alone)
    close(scores(model, (rows + candidates)[::-1])[::-1], alone)


@every_variant
def test_a_score_does_not_change_with_later_events(name, learnt):
    model, rows = learnt(name)[1], [row for row in HOLDOUT[100:400:15] if row["user"] is not None]
    ends = {row["user"]: row for row in HOLDOUT}
    rows = [row for row in rows if row["ts"] not in ends[row["user"]]["seen_time"][len(row["seen_time"]) + 1 :]]
    # Each row's own event is left out, and those after it are brought too.
    later = [
        row | {key: row[key] + own[len(row[key]) + 1 :] for key, own in ends[row["user"]].items() if "seen_" in key}
        for row in rows
    ]
    assert len(rows) > 10 and all(own["seen_time"][-1] > own["ts"] for own in later)
    close(scores(model, later), scores(model, rows))


@every_variant
def test_the_events_that_travel_with_a_model_are_those_of_the_store(name, learnt):
    model = learnt(name)[1]
    rows = [PLAYS[0] | {"user": user, "item": "t3", "ts": TOMORROW + 5000} for user in (7, 30, "a stranger", None)]
    brought = [with_timelines([*PLAYS, row], len(PLAYS))[0] for row in rows]
    with pytest.raises(RecmillError, match="refresh: event.*Bring seen_time, seen_item"):
        model.predict(rows)
    rows = list(map(without_loved, brought))
    close(scores(model, rows), scores(model, brought))
    close(scores(model, [rows[0] | {"ts": None}]), scores(model, [brought[0] | {"ts": TOMORROW}]))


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
    row = {key: own[:2] if isinstance(own, list) else own for key, own in HOLDOUT[5].items()}
    with pytest.raises(RecmillError, match=message):
        learnt("dlrm_hstu")[1].predict([row, row | change])
    with pytest.raises(RecmillError, match='no column "seen_time"'):
        learnt("dlrm_hstu")[1].predict([{key: own for key, own in row.items() if key != "seen_time"}])


@pytest.mark.parametrize("name", ["hstu", "ultra"])
def test_two_ranks_train_what_one_does(name, listens):
    settings = [*VARIANTS[name], *SGD, "train.sparse_optimizer.lr=0.05", "train.dense_optimizer.lr=0.01"]
    own = {
        "hstu": ["model.dropout=0", "train.batch_size=7"],
        "ultra": ["model.layer_dropout=0", "train.batch_size=299"],
    }
    one = listens.train(*settings, *own[name], "name=one", end=DAY2)
    more = ["train.tables={item: {sharding: row_wise}, action: {sharding: replicated}}", "train.pipelined=true"]
    two = listens.train(*settings, *own[name], *more, end=DAY2, nproc=2)
    assert_same_tensors(read_checkpoint(listens), read_checkpoint(listens, "one"), 1e-5)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-3)


@pytest.mark.parametrize("name", ["hstu", "ultra"])
def test_an_interrupted_job_without_recomputation_gives_the_same_model(name, listens, monkeypatch):
    settings = [*VARIANTS[name], f"train.batch_size={300 if name == 'ultra' else 30}", "train.epochs=2"]
    whole = listens.train(*settings, "model.recompute=true", "name=whole", end=DAY3)
    settings += ["model.recompute=false", "train.checkpoint.every_steps=2"]

    with interrupted_before_step(monkeypatch, 9):
        listens.train(*settings, end=DAY3)
    assert listens.train(*settings, end=DAY3)["metrics"] == whole["metrics"]
    assert_same_tensors(read_checkpoint(listens), read_checkpoint(listens, "whole"))


def test_accumulating_gives_the_whole_batchs_step(listens):
    settings = [*VARIANTS["dlrm_hstu"], *SGD, "model.layer_dropout=0", "train.sparse_optimizer.lr=0.05"]
    listens.train(*settings, "train.batch_size=300", "name=whole", end=DAY2)
    listens.train(*settings, "train.batch_size=100", "train.accumulate=3", end=DAY2)
    assert_same_tensors(read_checkpoint(listens), read_checkpoint(listens, "whole"), 1e-5)


def test_an_input_that_no_tower_reads_gets_rows_of_its_own(listens):
    settings = [
        *VARIANTS["hstu"],
        "train.batch_size=30",
        "features.genre={type: id, zch: {size: 32}}",
        "catalogue=item",
    ]
    listens.fg(*settings, rebuild=True, end=DAY2)
    model = registered_model(listens, listens.train(*settings, end=DAY2), "test")
    found = scores(model, [HOLDOUT[9] | {"seen_genre": [f"g{n}"] * len(HOLDOUT[9]["seen_time"])} for n in range(6)])
    assert len(np.unique(found.round(5))) == 5  # g4 and g5 are unknown


def test_another_model_trains_on_the_same_store_without_the_timelines(listens):
    result = listens.train("model={type: deepfm, label: keen}", "train.batch_size=32")
    assert result["metrics"]["auc"] < 0.65
    assert not list(listens.folder.glob("mlartifacts/**/past-seen*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["retrieval.features=[volume]"], "hstu needs exactly one timeline in retrieval.features"),
        (["retrieval.features=[seen, loved]"], "exactly one timeline"),
        (["model.type=dssm"], "seen is a timeline, which only hstu, sasrec, dlrm_hstu read"),
        (["export.dense=aot"], "export.dense does not apply to hstu"),
        (["features.seen.since=2025-03-02"], 'a timeline takes no "since"'),
        (["features.item.stub_type=true"], "only a stored feature's ids get ZCH rows"),
        (["features.more={type: id, input: seen_item, hash_bucket_size: 4}"], "cannot read seen_item"),
        (["model.heads=3"], "3 heads do not share a width of 64"),
        (["model={type: dlrm_hstu, quota: {of: seen_item, events: 2}}"], "up to 1,024 ids, without zch"),
        (["model={type: dlrm_hstu, longest: 5}"], "has up to 14 tokens"),
        (["model={type: dlrm_hstu, truncation: {after: 2, events: 1}}"], "less than the 2 layers"),
        (["model={type: dlrm_hstu, groups: {context: [seen]}}"], "seen is a timeline, which has no place there"),
    ],
)
def test_mistakes(settings, message, listens):
    with pytest.raises(RecmillError, match=message):
        listens.train(*settings)
