"""Which days a second run builds, and which it leaves."""

import os
import shutil

import pytest

from features.columns.days import Days
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.spark_jobs.daily_logs import (
    BY_TIME,
    LAYOUTS,
    LIFETIME_COUNT_FEATURE,
    USER_FEATURE,
    day_names,
    write_day,
    write_days,
)
from tests.support.project import (
    DAY1,
    DAY2,
    DAY3,
    DAY4,
    Project,
    hash_key,
)
from tests.support.zch_oracle import assert_torchrec_agrees

COUNT_RECENT = {"recent": {"type": "count", "by": "user", "window": "2d"}}


@pytest.mark.parametrize("path", LAYOUTS)
def test_an_unchanged_day_starts_no_spark_and_changes_nothing(make_three_day_project, forbid_spark, path):
    project = make_three_day_project(path)
    before = project.store_snapshot()
    forbid_spark()
    assert project.fg()["days"] == project.fg(day=DAY1)["days"] == project.fg(start=DAY1, end=DAY2)["days"] == []
    assert project.store_snapshot() == before


@pytest.mark.slow
def test_a_rerun_builds_only_named_days_that_changed_and_a_changed_pipeline_needs_a_rebuild(project):
    project.write_events(DAY1, user=["a", "b"])
    project.write_events(DAY2, user=["c", "a"])
    project.fg()
    before = project.store_snapshot()
    assert project.fg()["days"] == project.fg(day=DAY1)["days"] == []

    project.write_events(DAY1, user=["a", "b", "z"])
    with pytest.raises(RecmillError, match=r"(?s)changed since .*: features.user\..*--rebuild"):
        project.fg("features.user.default=nobody")
    assert project.store_snapshot() == before

    assert project.fg(day=DAY1)["days"] == [DAY1]
    assert (project.manifest(DAY1).number, project.manifest(DAY2).number) == (2, 1)
    assert project.stored_columns()["user__key"] == list(map(hash_key, "abzca"))
    assert_torchrec_agrees(project, "user")

    project.fg("source.where=user = 'b'", rebuild=True)
    assert project.stored_columns()["user__key"] == [hash_key("b")]
    assert project.manifest(DAY2).rows == 0


def test_without_folders_an_edited_file_and_a_deleted_day_are_noticed(project, capsys):
    write_days(project, range(3), path=BY_TIME).fg()
    shutil.rmtree(project.folder / f"store/features/dt={DAY2}")
    assert project.fg()["days"] == [DAY2]
    write_day(project, 0, "az")
    write_day(project, 3)
    assert project.fg()["days"] == [DAY4]
    assert f"the input of {DAY1} has changed" in capsys.readouterr().err


def test_a_backfill_without_point_in_time_features_leaves_later_days_as_they_are(project):
    write_days(project, range(3)).fg()
    later_manifests = project.manifest(DAY2), project.manifest(DAY3)
    write_day(project, 0, "xyz")
    result = project.fg(start=DAY1)
    assert result["days"] == [DAY1]
    assert result["stale"] == []
    assert (project.manifest(DAY2), project.manifest(DAY3)) == later_manifests


@pytest.mark.slow
def test_a_backfill_makes_stale_the_days_that_look_back_at_it_until_they_are_asked_for(
    project, tmp_path_factory, capsys
):
    write_days(project, range(6), USER_FEATURE | COUNT_RECENT).fg()
    os.utime(project.folder / f"events/{DAY2}/part.csv", (1, 1))
    assert project.fg(day=DAY2)["stale"] == []  # the same events

    write_day(project, 1, "aaab")
    before = project.store_snapshot()
    plan = project.fg(day=DAY2, dry_run=True)
    assert plan["reasons"] == {DAY2: "its files have changed"}
    assert plan["outdated"] == dict.fromkeys(day_names(2, 3), f"recent does not see the change to {DAY2}")
    assert project.fg(start=DAY1, dry_run=True)["days"] == day_names(1, 2, 3)
    assert project.store_snapshot() == before

    assert project.fg(day=DAY2)["stale"] == day_names(2, 3)
    assert f"To bring them up to date: --start {DAY3} --end {DAY4}" in capsys.readouterr().err
    assert [day["state"] for day in project.status()["days"]] == ["ready"] * 2 + ["stale"] * 2 + ["ready"] * 2
    assert project.fg(day=DAY4)["days"] == []
    assert project.fg(dry_run=True)["days"] == day_names(2, 3)
    result = project.fg(start=DAY3)
    assert result["days"] == day_names(2, 3)
    assert result["stale"] == []

    write_day(project, 6)
    clean = write_days(Project(tmp_path_factory.mktemp("clean")), range(7), USER_FEATURE | COUNT_RECENT)
    write_day(clean, 1, "aaab")
    assert project.fg()["stale"] == clean.fg()["stale"] == []
    assert project.stored_columns()["recent"] == clean.stored_columns()["recent"]


@pytest.mark.slow
def test_a_dry_run_with_mend_lists_the_earlier_and_the_stale_days_that_the_job_builds(project, capsys):
    write_days(project, range(6), USER_FEATURE | COUNT_RECENT).fg()
    write_day(project, 0, "aaab")
    write_day(project, 2, "aaab")
    pipeline, named_day = project.load(), Days.parse(DAY3)

    plan = commands.fg(pipeline, named_day, dry_run=True, mend=True)
    assert (plan["days"], plan["outdated"]) == (day_names(0, 1, 2, 3, 4), {})
    assert commands.fg(pipeline, named_day, mend=True)["days"] == plan["days"]
    assert "To bring them up to date" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_new_day_after_a_stale_one_is_stale_too_and_the_next_job_mends_both(project):
    write_days(project, [0, 2], USER_FEATURE | LIFETIME_COUNT_FEATURE).fg(f"source.gaps={DAY2}")
    write_day(project, 1)
    write_day(project, 3)
    project.fg(day=DAY2)
    assert project.fg(day=DAY4)["stale"] == [DAY3, DAY4]
    assert project.fg()["stale"] == []
    assert project.stored_columns()["ever"] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.slow
def test_days_beyond_one_whose_source_is_gone_are_not_built_in_vain(project, capsys):
    write_days(project, range(4), USER_FEATURE | LIFETIME_COUNT_FEATURE).fg()
    write_day(project, 0, "aaa")
    shutil.rmtree(project.folder / "events" / DAY3)
    assert project.fg(f"source.gaps={DAY2}", start=DAY1)["days"] == [DAY1, DAY2]
    assert f"{DAY3}, {DAY4} cannot be recomputed until" in capsys.readouterr().err


@pytest.mark.slow
def test_without_folders_a_backfill_mends_the_named_days_too(project):
    write_days(project, range(3), USER_FEATURE | LIFETIME_COUNT_FEATURE, BY_TIME).fg(start=DAY2)
    assert project.fg(start=DAY1)["days"] == [DAY1, DAY2, DAY3]
    assert project.stored_columns()["ever"] == [0, 0, 1, 1, 2, 2]


def test_a_dry_run_says_why_and_what_it_would_refuse(project, forbid_spark, capsys):
    write_days(project, range(2)).fg()
    write_day(project, 2)
    forbid_spark()
    assert project.fg(dry_run=True)["reasons"] == {DAY3: "it is new"}
    assert project.fg(rebuild=True, end=DAY1, dry_run=True)["reasons"] == {DAY1: "--rebuild asks for it"}
    resized = project.fg("features.user.zch.size=99", day=DAY2, dry_run=True)
    assert resized["reasons"] == {DAY2: "the zch settings of user have changed"}
    changed = project.fg("labels.click=price > 0", dry_run=True)
    reason = "the pipeline has changed: labels.click"
    assert (changed["refused"], changed["days"], changed["outdated"]) == (True, [], {DAY1: reason, DAY2: reason})
    assert project.fg("labels.click=price > 0", rebuild=True, dry_run=True)["reasons"][DAY1] == reason
    assert f"Would build {DAY1}, {DAY2}: {reason}." in capsys.readouterr().err


def test_a_dry_run_assumes_that_a_catalog_table_has_changed(tmp_path):
    project = Project(tmp_path).configure(source={"table": "log"})
    assert project.fg(day=DAY1, dry_run=True)["days"] == [DAY1]
