"""POST /predict scores a row alike in every form of request, and names the row and the field of any fault."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recmill
from features.engine.feature_engine import FeatureEngine
from features.io.records import ABSENT, extract_fields
from recmill.api import commands
from tests.support.project import DAY1, DAY1_START
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import RequestError
from trainer.server.predict_request import score_request
from trainer.serving.inputs.fast_path import FastPath

DAY4_START = DAY1_START + 3 * 86_400


# Unusual but valid values of each field.
ODD_VALUES = {
    "user": [None, "", "?", "3", 3.0, 99],
    "item": [None, "05", "5", 5.0, 2**70, -1, "é", True],
    "price": [None, 3, "2.5", "?", 1e9, 0],
    "word": [None, "", "?"],
    "words": [None, ["tea", "jam"], [], "|"],
    "pairs": [None, {"tea": 1.5, "jam": 2}, {}],
    "shelf": [None, "s1", "é", 4],
    "tags": [None, "a|e", ["b", "c", None], ["a", 1], [], 7, "a||zz"],
    "weight": [None, -1, -1.0, 2.5, "7"],
    "floor": [None, 1, "2"],
    "seen": [None, "1;2", [3, 4, 99], []],
    "eager": [None, 0.5],
    "ts": [DAY4_START, DAY4_START + 86_400 * 2, "2025-03-04 10:00", None],
}


odd_fields = st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in ODD_VALUES.items()})


@pytest.fixture(scope="module")
def score_body(market_champion):
    """A function from a body, as bytes or as an object, to the champion's scores. `fast` allows the fast path."""
    fast_path = FastPath(market_champion.inputs, market_champion.maps)

    def score(body, fast=True, **limits):
        encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        return score_request(market_champion, fast_path if fast else None, encoded, ServeSpec(**limits))["click"]

    return score


def with_matching_mask(row):
    """The feature `masked` needs one flag for each of the row's words."""
    words = row["words"]
    if isinstance(words, list):
        return row | {"mask": [True] * len(words)}
    return row | {"mask": "|".join("true" for word in (words or "").split("|") if word)}


def as_table(row):
    """In a table, a huge integer and a list of mixed types can only be text."""

    def as_cell(value):
        if type(value) is int and value > 2**62:
            return str(value)
        return ["a", "1"] if value == ["a", 1] else value

    return pa.Table.from_pylist([{name: as_cell(value) for name, value in row.items()}])


@pytest.mark.slow
@settings(max_examples=30)
@given(
    start=st.integers(0, 70),
    for_all=odd_fields,
    for_first_rows=st.lists(odd_fields, max_size=2),
    in_context=st.sets(st.sampled_from([*ODD_VALUES, "title", "trail"])),
)
def test_a_rows_score_is_the_same_on_every_path_and_beside_any_other_rows(
    market_champion, score_body, fourth_day_rows, start, for_all, for_first_rows, in_context
):
    rows = [row | for_all | odd for row, odd in zip(fourth_day_rows[start:], [*for_first_rows, {}, {}], strict=False)]
    rows = [with_matching_mask(row) | {"trail": rows[0]["trail"], "stays": rows[0]["stays"]} for row in rows]
    context = {name: rows[0][name] for name in in_context if all(name in row for row in rows)}
    candidates = [{k: v for k, v in row.items() if k not in context or repr(v) != repr(context[k])} for row in rows]

    expected = [market_champion.predict(as_table(row))["score"][0].as_py() for row in rows]
    np.testing.assert_allclose(market_champion.predict(rows)["score"], expected, rtol=0, atol=1e-6)
    for fast in (True, False):
        for body in ({"rows": rows}, {"context": context, "candidates": candidates}):
            np.testing.assert_allclose(score_body(body, fast), expected, rtol=0, atol=1e-6)


def test_the_contexts_features_are_computed_for_one_row(market_champion, score_body, fourth_day_rows, monkeypatch):
    row_counts_by_feature = {}
    real = FeatureEngine._run_operator
    monkeypatch.setattr(
        FeatureEngine,
        "_run_operator",
        lambda self, name: row_counts_by_feature.setdefault(name, []).append(len(self.raw)) or real(self, name),
    )
    context = {name: value for name, value in fourth_day_rows[1].items() if name != "item"}
    score_body({"context": context, "candidates": [{"item": n} for n in range(30)]}, fast=False)
    item_features = {"item", "shelf", "tags", "weight", "floor", "taste", "views"}
    assert row_counts_by_feature == {
        name: [30 if name in item_features else 1] for name in market_champion.features.features
    }

    row_counts_by_feature.clear()
    score_body({"context": context, "candidates": [{"item": n} for n in range(30)]})
    assert row_counts_by_feature and not row_counts_by_feature.keys() & {
        *item_features,
        "user",
        "seen",
        "eager",
        "scaled",
        "level",
        "word",
    } - {"views"}


def test_ids_too_large_for_a_float_stay_distinct(project):
    ids = [2**63 - 1, 2**63 - 2, 2**53, 2**53 + 1]
    project.write_events(DAY1, user=ids * 50)
    project.configure(train={"holdout": "0d", "batch_size": 16}).fg()
    project.train()
    commands.promote(project.load(), force=True)
    model = recmill.load_model("models:/test@champion", project.load().tracking_uri)
    expected = model.predict({"user": list(map(str, ids))})["score"].to_pylist()
    assert len(set(expected)) == 4
    for fast_path in (None, FastPath(model.inputs, model.tables.maps)):
        for other_id in (None, "a", 7.0, 2**64 - 1):
            body = json.dumps({"rows": [{"user": user} for user in (*ids, other_id)]}).encode()
            np.testing.assert_allclose(
                score_request(model, fast_path, body, ServeSpec())["click"][:4], expected, atol=1e-7
            )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("user", 1.7, "not exact whole numbers.*1.7"),
        ("item", 2.0**60, "not exact whole numbers"),
        ("tags", ["a", 1.7], "mixed lists"),
        ("price", "dear", 'not numbers.*"dear"'),
        ("price", [1, 2], "more than one number|cannot be read"),
        ("weight", 10**400, "infinite"),
        ("user", {"id": 1}, "cannot be read as ids"),
        ("item", [[1]], "cannot be read"),
        ("ts", DAY1_START, "would leak their future"),
        ("ts", "soon", "not times"),
    ],
)
def test_a_bad_value_is_refused_by_row_and_field(score_body, fourth_day_rows, field, value, message):
    rows = [row | {"user": "7", "tags": "a", "weight": 1} for row in fourth_day_rows[:6]]
    bad = [*rows[:4], rows[4] | {field: value}, rows[5]]
    rows_without_field = [{k: v for k, v in r.items() if k != field} for r in rows]
    for body, place, row in [
        ({"rows": bad}, r"rows\[4\]", 4),
        ({"context": {field: rows[0][field]}, "candidates": bad}, r"candidates\[4\]", 4),
        ({"context": {field: value}, "candidates": rows_without_field}, "context", None),
    ]:
        with pytest.raises(RequestError, match=message) as raised:
            score_body(body)
        raised.match(place)
        assert (raised.value.status, raised.value.content["row"], raised.value.content["field"]) == (422, row, field)


def test_a_row_without_a_needed_field_is_refused_whatever_the_others_have(score_body, fourth_day_rows):
    misspelt_row = {"itme" if name == "item" else name: value for name, value in fourth_day_rows[2].items()}
    with pytest.raises(RequestError, match=r'rows\[2\] has no "item".*Is "itme" a misspelling') as raised:
        score_body({"rows": [*fourth_day_rows[:2], misspelt_row, fourth_day_rows[3]]})
    assert raised.value.content | {"detail": ""} == {"detail": "", "row": 2, "field": "item"}


def test_rows_from_before_the_state_are_scored_if_they_supply_every_point_in_time_value(score_body, fourth_day_rows):
    old_row = fourth_day_rows[1] | {"ts": DAY1_START, "seen": [1, 2], "eager": 0.5}
    with pytest.raises(RequestError, match="Bring a column views"):
        score_body({"rows": [old_row]})
    assert len(score_body({"rows": [old_row | {"views": 0}, fourth_day_rows[2]]})) == 2


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"price": NaN}]}', 400, "not JSON"),
        (b'{"rows": [{"user": "\xff"}]}', 400, "not JSON"),
        (b"[" * 5000, 400, "not JSON"),
        ([{}], 422, "no keys"),
        ({"row": []}, 422, 'has "row"'),
        ({"rows": [], "candidates": []}, 422, "Send"),
        ({"rows": {}}, 422, "rows is not a list"),
        ({"context": [], "candidates": []}, 422, "context is not an object"),
        ({"rows": [{}, 3]}, 422, r"rows\[1\] is not an object"),
        ({"rows": [{}] * 11}, 413, "the limit is 10"),
    ],
)
def test_a_malformed_body_is_refused(score_body, body, status, message):
    with pytest.raises(RequestError, match=message) as raised:
        score_body(body, max_rows=10)
    assert raised.value.status == status


def test_no_rows_get_no_scores_and_too_many_values_get_413(score_body, fourth_day_rows):
    assert len(score_body({"rows": []})) == len(score_body({"context": {}, "candidates": []})) == 0
    context = fourth_day_rows[1] | {"title": "|".join(["tea"] * 5000)}
    with pytest.raises(RequestError, match="title would make .* values") as raised:
        score_body({"context": context, "candidates": [{"words": "tea", "mask": "true"}] * 100}, max_values=100_000)
    assert raised.value.status == 413


def test_a_small_request_cannot_take_much_memory_or_time(score_body, fourth_day_rows):
    context = {name: value for name, value in fourth_day_rows[1].items() if name != "item"}
    items = [{"item": number} for number in range(500)]
    optional = {"shelf": 1, "tags": 1, "weight": 1, "floor": 1, "seen": 1, "eager": 1, "views": 1, "other": 1.5}
    with_every_subset = [
        {"item": 1} | {name: optional[name] for bit, name in enumerate(optional) if subset >> bit & 1}
        for subset in range(256)
    ]
    for extra_context, candidates, message in [
        ({"user": "0" * 5000, "ts": None}, items, "would make"),
        ({"other": list(range(5000))}, [*items, {"item": 1, "other": [1]}], "other would make"),
        ({}, with_every_subset, "256 ways"),
    ]:
        body = {"context": context | {"other": "a"} | extra_context, "candidates": candidates}
        with pytest.raises(RequestError, match=message) as raised:
            score_body(body, max_values=100_000)
        assert raised.value.status == 413


def test_rows_may_spell_a_field_in_different_ways():
    rows = [{"geo.city": "a"}, {"geo": {"city": "b", "zip": 1}}, {"GEO.City": "c"}, {"geo": None}, {}]
    assert extract_fields(rows, ["geo.city"]) == {"geo.city": ["a", "b", "c", None, ABSENT]}
    both = extract_fields(rows[:2], ["geo", "geo.zip"])
    assert both == {"geo": [{"city": "a"}, {"city": "b", "zip": 1}], "geo.zip": [ABSENT, 1]}
