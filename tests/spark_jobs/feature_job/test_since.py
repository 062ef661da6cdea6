"""Features and joins that begin on a later day."""

import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from tests.support.project import (
    DAY1,
    DAY1_START,
    DAY2,
    DAY3,
    DAY4,
    Project,
    hash_key,
    interrupted_before_commit,
    nth_day,
)

ORIGINAL_FEATURES = {
    "user": {"type": "id", "vocab": {"size": 4}},
    "age": {"type": "raw"},
    "ever": {"type": "count", "by": "user"},
}
LATE_FEATURES = {
    "shop": {"type": "id", "zch": {"size": 16}, "since": DAY3},
    "friend": {"type": "id", "embedding_name": "user", "since": DAY3},
    "tip": {"type": "raw", "normalizer": "minmax", "since": DAY3},
    "height": {"type": "raw", "since": DAY3},
    "floors": {"type": "raw", "since": DAY3},
    "clicks": {"type": "sum", "input": "click", "by": "user", "since": DAY3},
}


def write_day(project, day):
    late_columns = {"shop": ["x", "y"], "friend": ["z", "a"], "tip": [day, day + 4]} if day >= 2 else {}
    project.write_events(nth_day(day), user=["a", "b"], ts=[DAY1_START + day * 86_400] * 2, **late_columns)


def configure(project, path, features):
    if features is ORIGINAL_FEATURES:
        project.write("users.csv", "user,age,height\na,30,180\n")
    project.write("shops.csv", "shop,floors\ny,3\n")
    joins = [{"path": "users.csv", "key": "user"}, {"path": "shops.csv", "key": "shop", "since": DAY3}]
    source = {"path": path, "time": "ts", "joins": joins[: 1 if features is ORIGINAL_FEATURES else 2]}
    return project.configure(source=source, features=features, fit={"end": DAY1})


@pytest.mark.slow
@pytest.mark.parametrize("path", ["events/{dt}", "events"])
def test_features_added_with_since_disturb_nothing(project, tmp_path_factory, path, capsys):
    write_day(project, 0)
    write_day(project, 1)
    configure(project, path, ORIGINAL_FEATURES).fg()
    before = project.store.manifests()
    added = (
        LATE_FEATURES
        if path == "events/{dt}"
        else {name: spec for name, spec in LATE_FEATURES.items() if name != "floors"}
    )
    configure(project, path, ORIGINAL_FEATURES | added)
    if added is not LATE_FEATURES:  # a join's key is read from every file, and the older ones lack it
        project.sections["source"]["joins"].pop()
    assert project.configure().fg()["days"] == []
    write_day(project, 2)
    write_day(project, 3)
    assert project.fg()["days"] == [DAY3, DAY4]
    assert "Warning" not in capsys.readouterr().err
    assert before.items() < project.store.manifests().items()

    day4_rows = project.stored_columns(DAY4)
    assert (day4_rows["ever"], day4_rows["clicks"], day4_rows["height"]) == ([3, 3], [0, 1], [180, 0])
    assert (day4_rows["user"], day4_rows["friend"], day4_rows["tip"]) == ([2, 3], [1, 2], [0.25, 1.25])
    assert day4_rows["shop__key"] == [hash_key("x"), hash_key("y")]
    assert day4_rows.get("floors") == ([0, 3] if added is LATE_FEATURES else None)
    assert "height" in project.store.side_table(project.manifest(DAY4).sides[0]).columns
    assert {day["state"] for day in project.status()["days"]} == {"ready"}

    whole = Project(tmp_path_factory.mktemp("whole")).configure(**project.sections)
    for name in ("events", "users.csv", "shops.csv"):
        (whole.folder / name).symlink_to(project.folder / name)
    whole.fg()
    assert [whole.stored_columns(nth_day(day)) for day in range(4)] == [
        project.stored_columns(nth_day(day)) for day in range(4)
    ]


def test_a_feature_cannot_be_added_to_days_that_are_built(project):
    write_day(project, 2)
    project.fg()
    for since in ("", f", since: {DAY3}"):
        with pytest.raises(RecmillError, match=f"(?s)changed since {DAY3}.*features.tip.*`since: {DAY4}`"):
            project.fg(f"features.tip={{type: raw{since}}}")
    assert "tip" not in pq.read_table(project.folder / "store/features").column_names


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"features.user.since={DAY2}"], "every feature has `since`"),
        (["features.a={type: raw, since: soon}"], 'features.a.since: "soon" is not a date'),
        ([f"features.a={{type: raw, input: x, since: {DAY2}}}", "features.b={type: raw, input: a}"], "b depends on a"),
        ([f"source.joins=[{{path: a, key: a, since: {DAY2}}}, {{path: b, key: b}}]"], "put a join with `since` after"),
        ([f"source.gaps={DAY2}..{DAY1}"], "ends before it begins"),
        (["source.gaps=[March]"], '"March" is not a day or a range'),
    ],
)
def test_a_mistake_in_since_or_gaps_is_refused(tmp_path, overrides, message):
    with pytest.raises(RecmillError, match=message):
        Project(tmp_path).load(*overrides)


@pytest.mark.slow
def test_a_refit_fits_a_late_feature_once_and_only_if_it_reaches_its_days(project, monkeypatch, capsys):
    features = {"friend": {"type": "id", "embedding_name": "user", "since": DAY3}, "tip": LATE_FEATURES["tip"]}
    project.configure(features=features | {"user": {"type": "id", "zch": {"size": 8}}}, fit={"end": DAY2})
    write_day(project, 1)
    write_day(project, 2)
    project.fg()
    assert project.fg(day=DAY2, dry_run=True)["days"] == []
    project.write_events(DAY3, user=["a"] * 3, friend=["b"] * 3, tip=[0, 1, 100])
    with interrupted_before_commit(monkeypatch, DAY3):
        project.fg(refit=True)
    project.fg(refit=True)
    assert project.stored_columns(DAY3)["tip"] == pytest.approx([0, 0.01, 1])

    write_day(project, 3)
    project.fg("features.user={type: id, vocab: {size: 4}}", end=DAY2, refit=True)
    project.fg(start=DAY4)
    assert project.stored_columns(DAY4)["tip"] == pytest.approx([0.03, 0.07])
    assert "--refit" not in capsys.readouterr().err
