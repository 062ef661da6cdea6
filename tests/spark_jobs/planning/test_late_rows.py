"""Rows that come after their day was built, days that have not ended, and sources that lose rows."""

import os
from datetime import date

import pytest

from features.columns.days import Days
from features.quality import pending_days
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.spark_jobs.daily_logs import (
    BY_TIME,
    DATED_FOLDER_PATH,
    LAYOUTS,
    LIFETIME_COUNT_FEATURE,
    USER_FEATURE,
    write_day,
    write_days,
)
from tests.support.project import DAY1, DAY2, DAY3, DAY4, hash_key, nth_day

MARKED_LAYOUTS = [DATED_FOLDER_PATH, pytest.param(BY_TIME, marks=pytest.mark.slow)]


def keys_and_counts(project, day):
    return sorted(zip(*(project.stored_columns(day)[name] for name in ("user__key", "ever")), strict=True))


def with_hashed_users(*pairs):
    return sorted((hash_key(user), count) for user, count in pairs)


def set_today(monkeypatch, day):
    monkeypatch.setattr(pending_days, "today", lambda _: date.fromisoformat(day))


@pytest.mark.parametrize("path", MARKED_LAYOUTS)
@pytest.mark.parametrize(
    "days",
    [pytest.param(Days(), id="plain"), pytest.param(Days.parse(DAY4), id="a day at a time", marks=pytest.mark.slow)],
)
def test_late_rows_are_stored_and_later_days_see_them(make_three_day_project, path, days):
    project = make_three_day_project(path)
    write_day(project, 1, "az", "late")
    write_day(project, 3, "az")
    result = commands.fg(project.load(), days, mend=bool(days))
    assert (result["days"], result["stale"]) == ([DAY2, DAY3, DAY4], [])
    assert keys_and_counts(project, DAY2) == with_hashed_users(("a", 1), ("a", 1), ("b", 1), ("z", 0))
    assert keys_and_counts(project, DAY4) == with_hashed_users(("a", 4), ("z", 1))
    assert project.manifest(DAY1).number == project.manifest(DAY4).number == 1


@pytest.mark.parametrize("path", MARKED_LAYOUTS)
def test_a_day_whose_source_lost_rows_is_rebuilt_only_when_named(make_three_day_project, path, capsys):
    project = make_three_day_project(path)
    write_day(project, 1, "a")
    write_day(project, 0, "x", "late")  # the second day is stale now, and half gone
    assert project.fg()["days"] == [DAY1]
    assert f"the source has fewer rows of {DAY2} than the store" in capsys.readouterr().err
    assert (project.fg()["days"], project.manifest(DAY2).rows) == ([], 2)
    assert (project.fg(day=DAY2)["days"], project.manifest(DAY2).rows) == ([DAY2], 1)


def test_files_that_were_only_copied_build_nothing(make_three_day_project, forbid_spark):
    project = make_three_day_project()
    for file in project.folder.glob("events/*/*"):
        os.utime(file, (1, 1))
    forbid_spark()
    assert project.fg()["days"] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", LAYOUTS)
def test_a_day_is_built_once_it_has_ended_and_is_no_part_of_the_fit_before(project, path, monkeypatch, capsys):
    write_days(
        project,
        range(3),
        USER_FEATURE | LIFETIME_COUNT_FEATURE | {"price": {"type": "raw", "normalizer": "zscore"}},
        path,
    )
    write_day(project, 0, "abcd")
    write_day(project, 3, "a")
    set_today(monkeypatch, DAY1)
    with pytest.raises(RecmillError, match=f"has not ended in UTC.*--end {DAY4}"):
        project.fg()
    set_today(monkeypatch, DAY4)
    assert project.fg()["days"] == [DAY1, DAY2, DAY3]
    assert f"{DAY4} has not ended in UTC" in capsys.readouterr().err
    assert str(project.store.read_fit(project.manifest(DAY3).fit).end) == DAY2
    set_today(monkeypatch, nth_day(4))
    assert project.fg()["days"] == [DAY4]


def test_a_row_dated_years_ahead_waits(project, capsys):
    write_days(project, range(3), path=BY_TIME)
    for day in range(3):
        write_day(project, day, range(20))
    write_day(project, 400, "a")
    assert project.fg()["days"] == [DAY1, DAY2, DAY3]
    assert f"the rows of {nth_day(400)} are dated well after the others" in capsys.readouterr().err
    assert project.fg(end=nth_day(400))["days"] == [nth_day(400)]


def test_a_file_that_grows_gives_new_days_and_the_rest_of_old_ones(project):
    project.configure(source={"path": "log.csv", "time": "ts"})
    project.write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n")
    project.fg()
    project.write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n{DAY1},b,1\n{DAY2},c,0\n")
    assert project.fg()["days"] == [DAY1, DAY2]
    assert project.stored_columns()["user__key"] == list(map(hash_key, "abc"))
