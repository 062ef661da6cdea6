"""Each retrieval model from events to recommendations. The oracle scores every pair separately, with `predict`."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY2, DAY3, DAY4, hash_key
from tests.support.simulated.tastes import (
    CATALOGUE_SIZE,
    HISTORY_LENGTH,
    ITEMS_WITH_EVENTS,
    SHELF_COUNT,
    raw_events,
    sku,
)
from trainer.families.tree import TREE
from trainer.families.two_tower import TWO_TOWER

pytestmark = pytest.mark.parametrize("kind", [*TWO_TOWER.models, *TREE.models])
CATALOGUE = sorted(map(sku, range(CATALOGUE_SIZE)), key=hash_key)


def clicks_by_user(rows):
    clicks = defaultdict(list)
    for row in (row for row in rows if row["clicked"] and row["user"] is not None):
        clicks[row["user"]].append(row["item"])
    return clicks


def every_score(model, users, events):
    """Returns each user's score for each item, as [users, CATALOGUE]. Items take their colours from `events`."""
    colours = {row["item"]: row["colours"] for row in events}
    pairs = [user | {"item": item, "colours": colours.get(item)} for user in users for item in CATALOGUE]
    return model.predict(pairs)["score"].to_numpy().reshape(len(users), -1)


@pytest.mark.slow
def test_metrics_agree_with_brute_force(kind, train_on_tastes, tastes_with_models):
    result, model = train_on_tastes(kind)
    earlier_events = raw_events(tastes_with_models, DAY1, DAY2, DAY3)
    earlier_clicks = clicks_by_user(earlier_events)
    queries = {}
    for number, row in enumerate(row for row in raw_events(tastes_with_models, DAY4) if row["clicked"] and row["item"]):
        user = {"user": row["user"], "hour": row["hour"], "seen": earlier_clicks[row["user"]][-HISTORY_LENGTH:]}
        queries.setdefault(row["user"] or f"nobody {number}", (user, set()))[1].add(row["item"])
    evaluated_users = [
        (user, new_clicks)
        for user, clicked_items in queries.values()
        if (new_clicks := clicked_items - set(earlier_clicks[user["user"]]))
    ]
    is_seen = np.array([[item in earlier_clicks[user["user"]] for item in CATALOGUE] for user, _ in evaluated_users])
    is_relevant = np.array([[item in clicked_items for item in CATALOGUE] for _, clicked_items in evaluated_users])
    counts = Counter(row["item"] for row in earlier_events if row["clicked"])
    # Subtracting a little for each place breaks ties in the catalogue's order.
    popularity = np.array([counts[item] - place / 1000 for place, item in enumerate(CATALOGUE)])

    expected = {}
    for prefix, scores in (
        ("", every_score(model, [user for user, _ in evaluated_users], earlier_events)),
        ("popular_", popularity),
    ):
        scores = np.where(is_seen, -1e9, scores)
        for k in (5, 20):
            top_k = np.argsort(-scores, axis=1, kind="stable")[:, :k]
            hits = np.take_along_axis(is_relevant, top_k, 1)
            expected[f"{prefix}recall_at_{k}"] = (hits.sum(1) / is_relevant.sum(1)).mean()
            expected[f"{prefix}ndcg_at_{k}"] = ndcg_score(is_relevant, scores, k=k)
            if not prefix:  # these are reported for the model alone
                expected[f"hit_rate_at_{k}"] = hits.any(1).mean()
                expected[f"mrr_at_{k}"] = (hits.any(1) / (hits.argmax(1) + 1)).mean()
                expected[f"coverage_at_{k}"] = len(np.unique(top_k)) / CATALOGUE_SIZE
    assert result["metrics"] == pytest.approx(expected | {"auc": None, "logloss": None})
    assert expected["recall_at_20"] > 2 * expected["popular_recall_at_20"]
    assert tastes_with_models.evaluate(f"name={kind}")["metrics"] == pytest.approx(expected)


def test_it_recommends_the_best_items_that_are_neither_seen_nor_excluded(kind, train_on_tastes, tastes_with_models):
    model = train_on_tastes(kind)[1]
    clicks = clicks_by_user(events := raw_events(tastes_with_models, DAY1, DAY2, DAY3, DAY4))
    users = [{"user": n, "hour": 0.05} for n in range(0, 60, 5)]
    excluded = [[sku(n), sku(n + 6), "no such item"] for n in range(len(users))]
    scores = every_score(model, users, events)
    for keep_seen in (False, True):
        answers = model.recommend(users, 7, exclude=excluded, keep_seen=keep_seen).to_pylist()
        for user, user_excluded, user_scores, answer in zip(users, excluded, scores, answers, strict=True):
            eligible_scores = dict(zip(CATALOGUE, user_scores, strict=True))
            eligible_scores = {
                item: eligible_scores[item]
                for item in eligible_scores.keys() - {*user_excluded, *([] if keep_seen else clicks[user["user"]])}
            }
            assert answer["items"] == sorted(eligible_scores, key=eligible_scores.get, reverse=True)[:7]
            assert answer["scores"] == pytest.approx([eligible_scores[item] for item in answer["items"]], abs=1e-5)


def test_a_new_item_without_an_embedding_row_is_retrieved_by_its_shelf(kind, train_on_tastes):
    users = [{"user": n, "hour": 0.05} for n in range(12, 48)]
    new_items = list(map(sku, range(ITEMS_WITH_EVENTS, CATALOGUE_SIZE)))
    rankings = train_on_tastes(kind)[1].recommend(users, CATALOGUE_SIZE)["items"].to_pylist()
    best_new_items = [next(item for item in ranking if item in new_items) for ranking in rankings]
    assert (
        np.mean(
            [
                best_new_item == new_items[user["user"] % SHELF_COUNT]
                for best_new_item, user in zip(best_new_items, users, strict=True)
            ]
        )
        > 0.85
    )
    assert (
        np.median(
            [ranking.index(best_new_item) for ranking, best_new_item in zip(rankings, best_new_items, strict=True)]
        )
        < CATALOGUE_SIZE / SHELF_COUNT
    )


def test_any_user_gets_the_whole_catalogue_when_k_exceeds_it(kind, train_on_tastes):
    model = train_on_tastes(kind)[1]
    users = [{"user": "a stranger"}, {"user": None}, {"user": 20, "seen": []}, {"user": 20, "seen": None}]
    users = [user | {"hour": None} for user in users]
    answers = model.recommend(users, 10**9, keep_seen=True).to_pylist()
    for answer in answers:
        assert sorted(answer["items"], key=hash_key) == CATALOGUE
        assert np.isfinite(answer["scores"]).all() and (np.diff(answer["scores"]) <= 0).all()
    assert answers[2]["items"] == answers[3]["items"]
    assert model.recommend(users[:1], 3, exclude=[CATALOGUE]).to_pylist() == [{"items": [], "scores": []}]
    assert model.recommend([]).to_pylist() == []
    with pytest.raises(RecmillError, match='no column "hour"'):
        model.recommend([{"user": 1}])
