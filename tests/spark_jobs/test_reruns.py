"""What a second run builds, and what it leaves."""

import os
import shutil

import pytest

from features.runtime.errors import RecmillError
from spark_jobs.runtime import session
from tests.support.project import DAY1, DAY2, DAY3, DAY4, MIDNIGHT, Project, interrupted_before_commit, nth_day

USER = {"user": {"type": "id", "zch": {"size": 64}}}
WINDOW = {"recent": {"type": "count", "by": "user", "window": "2d"}}
EVER = {"ever": {"type": "count", "by": "user"}}


def write_day(project, day, users=("a", "b")):
    project.day(
        nth_day(day), user=list(users), ts=[MIDNIGHT + day * 86_400 + 60] * len(users), price=[day] * len(users)
    )


def logs(project, days, features=USER):
    for day in days:
        write_day(project, day)
    return project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)


def names(*days):
    return list(map(nth_day, days))


@pytest.fixture
def no_spark(monkeypatch):
    """From its call on, a job fails if it asks for Spark."""
    return lambda: monkeypatch.setattr(session, "launched_session", lambda *_: pytest.fail("Spark was started"))


@pytest.mark.parametrize("path", ["events/{dt}", "events"])
def test_an_unchanged_day_starts_no_spark_and_changes_nothing(project, no_spark, path):
    logs(project, range(2), USER | EVER).configure(source={"path": path, "time": "ts"}).fg()
    before = project.snapshot()
    no_spark()
    assert project.fg()["days"] == project.fg(day=DAY1)["days"] == project.fg(start=DAY1, end=DAY2)["days"] == []
    assert project.snapshot() == before


def test_without_folders_an_edited_file_and_a_deleted_day_are_noticed(project, capsys):
    logs(project, range(3)).configure(source={"path": "events", "time": "ts"}).fg()
    shutil.rmtree(project.folder / f"store/features/dt={DAY2}")
    assert project.fg()["days"] == [DAY2]
    write_day(project, 0, "az"), write_day(project, 3)
    assert project.fg()["days"] == [DAY4]
    assert f"the input of {DAY1} has changed" in capsys.readouterr().err


def test_a_backfill_without_point_in_time_features_leaves_later_days_as_they_are(project):
    logs(project, range(3)).fg()
    later = project.manifest(DAY2), project.manifest(DAY3)
    write_day(project, 0, "xyz")
    assert (result := project.fg(start=DAY1))["days"] == [DAY1]
    assert result["stale"] == []
    assert (project.manifest(DAY2), project.manifest(DAY3)) == later


def test_a_backfill_makes_stale_the_days_that_look_back_at_it_until_they_are_asked_for(
    project, tmp_path_factory, capsys
):
    logs(project, range(6), USER | WINDOW).fg()
    os.utime(project.folder / f"events/{DAY2}/part.parquet", (1, 1))
    assert project.fg(day=DAY2)["stale"] == []  # the same events

    write_day(project, 1, "aaab")
    before = project.snapshot()
    plan = project.fg(day=DAY2, dry_run=True)
    assert plan["reasons"] == {DAY2: "its files have changed"}
    assert plan["outdated"] == dict.fromkeys(names(2, 3), f"recent does not see the change to {DAY2}")
    assert project.fg(start=DAY1, dry_run=True)["days"] == names(1, 2, 3)
    assert project.snapshot() == before

    assert project.fg(day=DAY2)["stale"] == names(2, 3)
    assert f"To bring them up to date: --start {DAY3} --end {DAY4}" in capsys.readouterr().err
    assert [day["state"] for day in project.status()["days"]] == ["ready"] * 2 + ["stale"] * 2 + ["ready"] * 2
    assert project.fg(day=DAY4)["days"] == []
    assert project.fg(dry_run=True)["days"] == names(2, 3)
    assert (result := project.fg(start=DAY3))["days"] == names(2, 3)
    assert result["stale"] == []

    write_day(project, 6)
    clean = logs(Project(tmp_path_factory.mktemp("clean")), range(7), USER | WINDOW)
    write_day(clean, 1, "aaab")
    assert project.fg()["stale"] == clean.fg()["stale"] == []
    assert project.rows()["recent"] == clean.rows()["recent"]


def test_a_new_day_after_a_stale_one_is_stale_too_and_the_next_job_mends_both(project):
    logs(project, [0, 2], USER | EVER).fg(f"source.gaps={DAY2}")
    write_day(project, 1), write_day(project, 3)
    project.fg(day=DAY2)
    assert project.fg(day=DAY4)["stale"] == [DAY3, DAY4]
    assert project.fg()["stale"] == []
    assert project.rows()["ever"] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_dry_run_says_why_and_what_it_would_refuse(project, no_spark, capsys):
    logs(project, range(2)).fg()
    write_day(project, 2)
    no_spark()
    assert project.fg(dry_run=True)["reasons"] == {DAY3: "it is new"}
    assert project.fg(rebuild=True, end=DAY1, dry_run=True)["reasons"] == {DAY1: "--rebuild asks for it"}
    resized = project.fg("features.user.zch.size=99", day=DAY2, dry_run=True)
    assert resized["reasons"] == {DAY2: "the zch settings of user have changed"}
    changed, why = project.fg("labels.click=price > 0", dry_run=True), "the pipeline has changed: labels.click"
    assert (changed["refused"], changed["days"], changed["outdated"]) == (True, [], {DAY1: why, DAY2: why})
    assert project.fg("labels.click=price > 0", rebuild=True, dry_run=True)["reasons"][DAY1] == why
    assert f"Would build {DAY1}, {DAY2}: {why}." in capsys.readouterr().err


def test_a_missing_folder_is_an_error_until_it_is_declared_a_gap(project):
    logs(project, [0, 3])
    for days in ({}, {"start": DAY1}, {"end": DAY4}, {"start": DAY2, "end": DAY4}):
        with pytest.raises(RecmillError, match=f"No files for {DAY2}, {DAY3}: .*source.gaps"):
            project.fg(**days)
    project.fg(day=DAY1)
    with pytest.raises(RecmillError, match=f"No files for {DAY3}: "):
        project.fg(f"source.gaps=[{DAY2}]")
    project.write(f"events/{DAY2}/part.parquet", "a declared gap is not read, whatever it holds")
    gaps = f"source.gaps={DAY2}..{DAY3}"
    assert (project.fg(gaps, day=DAY3)["days"], project.fg(gaps)["days"]) == ([], [DAY4])
    assert [day["state"] for day in project.status(gaps)["days"]] == ["ready", "gap", "gap", "ready"]
    assert [day["state"] for day in project.status()["days"]] == ["ready", "not built", "missing", "ready"]


def test_a_folder_without_rows_is_an_error_and_a_day_that_where_empties_is_done(project):
    logs(project, range(2)).write(f"events/{DAY3}/part.csv", "user,ts,price,clicked\n")
    with pytest.raises(RecmillError, match=f"No rows for {DAY3}.*source.gaps"):
        project.fg()
    assert project.fg("source.where=price = 0", end=DAY2)["days"] == [DAY1, DAY2]
    assert project.manifest(DAY2).rows == 0


def test_a_long_range_keeps_the_chunks_before_a_bad_day_and_resumes(project, capsys):
    logs(project, range(5), USER | EVER).configure(job={"chunk_days": 2}).day(nth_day(4), user=["a"], ts=["soon"])
    with pytest.raises(RecmillError, match="column ts"):
        project.fg()
    assert f"Committed before the job stopped: 4 days from {DAY1} to {DAY4}" in capsys.readouterr().err
    write_day(project, 4)
    assert project.fg()["days"] == names(4)
    assert project.rows()["ever"] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("path", ["events/{dt}", "events"])
def test_an_interrupted_refit_resumes_with_its_fit(project, monkeypatch, path):
    features = USER | EVER | {"price": {"type": "raw", "normalizer": "minmax"}}
    logs(project, range(4), features).configure(source={"path": path, "time": "ts"}).fg()
    project.configure(job={"chunk_days": 2}, fit={"end": DAY2})
    with interrupted_before_commit(monkeypatch, DAY4):
        project.fg(refit=True)
    assert project.status()["days"][-1]["reason"] == "there is a newer fit of price"
    assert project.fg(refit=True)["days"] == [DAY4]
    assert project.manifest(DAY4).fit == project.manifest(DAY1).fit
    assert project.rows()["price"][::2] == project.rows()["ever"][::2] == [0, 1, 2, 3]
    assert len(project.fg(refit=True, dry_run=True)["days"]) == 4


def test_a_resumed_rebuild_takes_up_a_mended_side_table_and_another_fit(project, monkeypatch):
    project.write("users.csv", "user,age\na,30\n")
    source = {"path": "events/{dt}", "time": "ts", "joins": [{"path": "users.csv", "key": "user"}]}
    logs(project, range(2)).configure(source=source, features={"age": {"type": "raw"}})
    with interrupted_before_commit(monkeypatch, DAY2):
        project.fg(refit=True)
    assert project.fg(refit=True, dry_run=True)["days"] == [DAY2]
    assert project.fg(f"fit.end={DAY1}", refit=True, dry_run=True)["days"] == [DAY1, DAY2]
    project.write("users.csv", "user,age\na,777\n")
    assert project.fg(refit=True, dry_run=True)["reasons"][DAY1] == "a side table has changed"


def test_days_beyond_one_whose_source_is_gone_are_not_built_in_vain(project, capsys):
    logs(project, range(4), USER | EVER).fg()
    write_day(project, 0, "aaa")
    shutil.rmtree(project.folder / "events" / DAY3)
    assert project.fg(f"source.gaps={DAY2}", start=DAY1)["days"] == [DAY1, DAY2]
    assert f"Nothing can mend {DAY3}, {DAY4} until" in capsys.readouterr().err


def test_without_folders_a_backfill_mends_the_named_days_too(project):
    logs(project, range(3), USER | EVER).configure(source={"path": "events", "time": "ts"}).fg(start=DAY2)
    assert project.fg(start=DAY1)["days"] == [DAY1, DAY2, DAY3]
    assert project.rows()["ever"] == [0, 0, 1, 1, 2, 2]


def test_a_dry_run_takes_a_source_that_spark_reads_for_changed(tmp_path):
    project = Project(tmp_path).configure(source={"table": "log"})
    assert project.fg(day=DAY1, dry_run=True)["days"] == [DAY1]
