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
from tests.support.project import DAY1, MIDNIGHT
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import RequestError
from trainer.server.predict_request import score_request
from trainer.serving.inputs.fast_path import FastPath

FIRST_DAY = MIDNIGHT + 3 * 86_400
ODD = {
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
    "ts": [FIRST_DAY, FIRST_DAY + 86_400 * 2, "2025-03-04 10:00", None],
}
changes = st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in ODD.items()})


@pytest.fixture(scope="module")
def ask(champion):
    shortcut = FastPath(champion.inputs, champion.maps)

    def ask(body, quick=True, **limits):
        encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        return score_request(champion, shortcut if quick else None, encoded, ServeSpec(**limits))["click"]

    return ask


@settings(max_examples=30)
@given(st.integers(0, 70), changes, st.lists(changes, max_size=2), st.sets(st.sampled_from([*ODD, "title", "trail"])))
def test_a_rows_score_is_the_same_by_every_way_and_in_any_company(champion, ask, new_rows, start, all_, some, shared):
    rows = [row | {"mask": None} | all_ | own for row, own in zip(new_rows[start:], [*some, {}, {}], strict=False)]
    rows = [row | {"mask": None, "trail": rows[0]["trail"], "stays": rows[0]["stays"]} for row in rows]
    rows = [
        row
        | {
            "mask": [True] * len(w)
            if isinstance(w := row["words"], list)
            else "|".join("true" for _ in filter(None, (w or "").split("|")))
        }
        for row in rows
    ]
    context = {name: rows[0][name] for name in shared if all(name in row for row in rows)}
    candidates = [{k: v for k, v in row.items() if k not in context or repr(v) != repr(context[k])} for row in rows]

    def alone(row):
        """As a table, where a list of two kinds and a huge integer can only be text."""
        return pa.Table.from_pylist(
            [
                {
                    k: str(v) if type(v) is int and v > 2**62 else ["a", "1"] if v == ["a", 1] else v
                    for k, v in row.items()
                }
            ]
        )

    expected = [champion.predict(alone(row))["score"][0].as_py() for row in rows]
    np.testing.assert_allclose(champion.predict(rows)["score"], expected, rtol=0, atol=1e-6)
    for quick in (True, False):
        for body in ({"rows": rows}, {"context": context, "candidates": candidates}):
            np.testing.assert_allclose(ask(body, quick), expected, rtol=0, atol=1e-6)


def test_the_contexts_features_are_computed_for_one_row(champion, ask, new_rows, monkeypatch):
    sizes, real = {}, FeatureEngine._run_operator
    monkeypatch.setattr(
        FeatureEngine,
        "_run_operator",
        lambda self, name: sizes.setdefault(name, []).append(len(self.raw)) or real(self, name),
    )
    context = {name: value for name, value in new_rows[1].items() if name != "item"}
    ask({"context": context, "candidates": [{"item": n} for n in range(30)]}, quick=False)
    by_item = {"item", "shelf", "tags", "weight", "floor", "taste", "views"}
    assert sizes == {name: [30 if name in by_item else 1] for name in champion.features.features}

    sizes.clear()
    ask({"context": context, "candidates": [{"item": n} for n in range(30)]})
    assert sizes and not sizes.keys() & {*by_item, "user", "seen", "eager", "scaled", "level", "word"} - {"views"}


def test_ids_past_a_floats_precision_stay_apart(project):
    ids = [2**63 - 1, 2**63 - 2, 2**53, 2**53 + 1]
    project.day(DAY1, user=ids * 50)
    project.configure(train={"holdout": "0d", "batch_size": 16}).fg()
    project.train(), commands.promote(project.load(), force=True)
    model = recmill.load_model("models:/test@champion", project.load().tracking_uri)
    expected = model.predict({"user": list(map(str, ids))})["score"].to_pylist()
    assert len(set(expected)) == 4
    for shortcut in (None, FastPath(model.inputs, model.tables.maps)):
        for beside in (None, "a", 7.0, 2**64 - 1):
            body = json.dumps({"rows": [{"user": each} for each in (*ids, beside)]}).encode()
            np.testing.assert_allclose(
                score_request(model, shortcut, body, ServeSpec())["click"][:4], expected, atol=1e-7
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
        ("ts", MIDNIGHT, "would leak their future"),
        ("ts", "soon", "not times"),
    ],
)
def test_a_bad_value_is_refused_by_row_and_field(ask, new_rows, field, value, message):
    rows = [row | {"user": "7", "tags": "a", "weight": 1} for row in new_rows[:6]]
    bad, lacking = (
        [*rows[:4], rows[4] | {field: value}, rows[5]],
        [{k: v for k, v in r.items() if k != field} for r in rows],
    )
    for body, place, row in [
        ({"rows": bad}, r"rows\[4\]", 4),
        ({"context": {field: rows[0][field]}, "candidates": bad}, r"candidates\[4\]", 4),
        ({"context": {field: value}, "candidates": lacking}, "context", None),
    ]:
        with pytest.raises(RequestError, match=message) as refusal:
            ask(body)
        refusal.match(place)
        assert (refusal.value.status, refusal.value.content["row"], refusal.value.content["field"]) == (422, row, field)


def test_a_row_without_a_needed_field_is_refused_whatever_the_others_have(ask, new_rows):
    slip = {"itme" if name == "item" else name: value for name, value in new_rows[2].items()}
    with pytest.raises(RequestError, match=r'rows\[2\] has no "item".*Is "itme" a slip') as refusal:
        ask({"rows": [*new_rows[:2], slip, new_rows[3]]})
    assert refusal.value.content | {"detail": ""} == {"detail": "", "row": 2, "field": "item"}


def test_old_rows_are_scored_once_they_bring_their_own_past(ask, new_rows):
    old = new_rows[1] | {"ts": MIDNIGHT, "seen": [1, 2], "eager": 0.5}
    with pytest.raises(RequestError, match="Bring a column views"):
        ask({"rows": [old]})
    assert len(ask({"rows": [old | {"views": 0}, new_rows[2]]})) == 2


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
def test_a_body_of_another_form(ask, body, status, message):
    with pytest.raises(RequestError, match=message) as refusal:
        ask(body, max_rows=10)
    assert refusal.value.status == status


def test_no_rows_and_too_many_values(ask, new_rows):
    assert len(ask({"rows": []})) == len(ask({"context": {}, "candidates": []})) == 0
    context = new_rows[1] | {"title": "|".join(["tea"] * 5000)}
    with pytest.raises(RequestError, match="title would make .* values") as refusal:
        ask({"context": context, "candidates": [{"words": "tea", "mask": "true"}] * 100}, max_values=100_000)
    assert refusal.value.status == 413


def test_a_small_request_cannot_take_much_memory_or_time(ask, new_rows):
    context, items = {k: own for k, own in new_rows[1].items() if k != "item"}, [{"item": n} for n in range(500)]
    optional = ["shelf", "tags", "weight", "floor", "seen", "eager", "views", "other"]
    for own, candidates, message in [
        ({"user": "0" * 5000, "ts": None}, items, "would make"),
        ({"other": list(range(5000))}, [*items, {"item": 1, "other": [1]}], "other would make"),
        (
            {},
            [
                {"item": 1} | {k: 1.5 if k == "other" else 1 for b, k in enumerate(optional) if n >> b & 1}
                for n in range(256)
            ],
            "256 ways",
        ),
    ]:
        with pytest.raises(RequestError, match=message) as refusal:
            ask({"context": context | {"other": "a"} | own, "candidates": candidates}, max_values=100_000)
        assert refusal.value.status == 413


def test_rows_may_spell_a_field_in_different_ways():
    rows = [{"geo.city": "a"}, {"geo": {"city": "b", "zip": 1}}, {"GEO.City": "c"}, {"geo": None}, {}]
    assert extract_fields(rows, ["geo.city"]) == {"geo.city": ["a", "b", "c", None, ABSENT]}
    both = extract_fields(rows[:2], ["geo", "geo.zip"])
    assert both == {"geo": [{"city": "a"}, {"city": "b", "zip": 1}], "geo.zip": [ABSENT, 1]}
