"""Rows that come after their day was built, days that have not ended, and sources that lose rows."""

import os
from datetime import date

import pytest

from features.columns.days import Days
from features.quality import pending_days
from features.runtime.errors import RecmillError
from recmill.api import commands
from spark_jobs.runtime import session
from tests.support.project import DAY1, DAY2, DAY3, DAY4, MIDNIGHT, hash_key, nth_day

FEATURES = {"user": {"type": "id", "zch": {"size": 64}}, "before": {"type": "count", "by": "user"}}
layouts = pytest.mark.parametrize("path", ["events/{dt}", "events"])


def deliver(project, day, users, part="part"):
    lines = "".join(f"{MIDNIGHT + day * 86_400 + 60},{user},{n % 2},{day}\n" for n, user in enumerate(users))
    return project.write(f"events/{nth_day(day)}/{part}.csv", "ts,user,clicked,price\n" + lines)


def three_days(project, path, features=FEATURES):
    for day in range(3):
        deliver(project, day, "ab")
    return project.configure(source={"path": path, "time": "ts"}, features=features)


def counts(project, day):
    return sorted(zip(*(project.rows(day)[name] for name in ("user__key", "before")), strict=True))


def keyed(*pairs):
    return sorted((hash_key(user), count) for user, count in pairs)


def set_today(monkeypatch, day):
    monkeypatch.setattr(pending_days, "today", lambda _: date.fromisoformat(day))


@layouts
@pytest.mark.parametrize("days", [Days(), Days.parse(DAY4)], ids=["plain", "a day at a time"])
def test_late_rows_are_stored_and_later_days_see_them(project, path, days):
    three_days(project, path).fg()
    deliver(project, 1, "az", "late"), deliver(project, 3, "az")
    result = commands.fg(project.load(), days, mend=bool(days))
    assert (result["days"], result["stale"]) == ([DAY2, DAY3, DAY4], [])
    assert counts(project, DAY2) == keyed(("a", 1), ("a", 1), ("b", 1), ("z", 0))
    assert counts(project, DAY4) == keyed(("a", 4), ("z", 1))
    assert project.manifest(DAY1).number == project.manifest(DAY4).number == 1


@layouts
def test_a_source_that_has_lost_rows_takes_none_from_the_store(project, path, capsys):
    three_days(project, path).fg()
    deliver(project, 1, "a"), deliver(project, 0, "x", "late")  # the second day is stale now, and half gone
    assert project.fg()["days"] == [DAY1]
    assert f"the source has fewer rows of {DAY2} than the store" in capsys.readouterr().err
    assert (project.fg()["days"], project.manifest(DAY2).rows) == ([], 2)
    assert (project.fg(day=DAY2)["days"], project.manifest(DAY2).rows) == ([DAY2], 1)


def test_files_that_were_only_copied_build_nothing(project, monkeypatch):
    three_days(project, "events/{dt}").fg()
    for file in project.folder.glob("events/*/*"):
        os.utime(file, (1, 1))
    monkeypatch.setattr(session, "launched_session", lambda *_: pytest.fail("Spark was started"))
    assert project.fg()["days"] == []


@layouts
def test_a_day_is_built_once_it_has_ended_and_is_no_part_of_the_fit_before(project, path, monkeypatch, capsys):
    three_days(project, path, FEATURES | {"price": {"type": "raw", "normalizer": "zscore"}})
    deliver(project, 0, "abcd"), deliver(project, 3, "a")
    set_today(monkeypatch, DAY1)
    with pytest.raises(RecmillError, match=f"has not ended in UTC.*--end {DAY4}"):
        project.fg()
    set_today(monkeypatch, DAY4)
    assert project.fg()["days"] == [DAY1, DAY2, DAY3]
    assert f"{DAY4} has not ended in UTC" in capsys.readouterr().err
    assert str(project.store.fit(project.manifest(DAY3).fit).end) == DAY2
    set_today(monkeypatch, nth_day(4))
    assert project.fg()["days"] == [DAY4]


def test_a_row_dated_years_ahead_waits(project, capsys):
    three_days(project, "events", {"user": FEATURES["user"]})
    for day in range(3):
        deliver(project, day, range(20))
    deliver(project, 400, "a")
    assert project.fg()["days"] == [DAY1, DAY2, DAY3]
    assert f"the rows of {nth_day(400)} are dated well after the others" in capsys.readouterr().err
    assert project.fg(end=nth_day(400))["days"] == [nth_day(400)]


def test_a_pipeline_with_another_source_is_kept_out_of_the_store(project):
    three_days(project, "events/{dt}").fg()
    before, other = project.snapshot(), project.folder / "other.yaml"
    project.write(f"more/{DAY4}/part.csv", f"ts,user,clicked\n{DAY4},q,1\n")
    other.write_text(project.path.read_text().replace("events/", "more/"))
    for pipeline in (commands.load(other), commands.load(other, ["name=other"])):
        for rebuild in (False, True):
            with pytest.raises(RecmillError, match=r"days of the pipeline test \(pipeline.yaml\).*store of its own"):
                commands.fg(pipeline, Days(), rebuild)
        with pytest.raises(RecmillError, match="reads another source"):
            commands.train(pipeline, Days())
    assert project.snapshot() == before

    assert project.fg("name=same_source")["days"] == []
    (project.folder / "events").rename(project.folder / "moved")
    assert project.fg("source.path=moved/{dt}")["days"] == []


def test_a_store_whose_days_name_no_builder_is_told_by_its_models_and_files(project):
    three_days(project, "events/{dt}").fg()
    for day, manifest in project.store.manifests().items():
        released = manifest.model_dump_json(exclude={"job": {"builder"}})
        project.write(f"store/features/dt={day}/{manifest.file_name}", released)
    project.write("store/checkpoints/test/_pinned/none", "")
    project.write(f"more/{DAY4}/part.csv", f"ts,user,clicked\n{DAY4},q,1\n")
    with pytest.raises(RecmillError, match="days of the pipeline test, which reads another source"):
        project.fg("name=other", "source.path=more/{dt}")
    assert project.fg("name=same_source")["days"] == []
