"""A job that is stopped keeps what it committed, and the same command goes on from there."""

import pytest

from features.runtime.errors import RecmillError
from tests.spark_jobs.daily_logs import LAYOUTS, LIFETIME_COUNT_FEATURE, USER_FEATURE, day_names, write_day, write_days
from tests.support.project import DAY1, DAY2, DAY4, interrupted_before_commit, nth_day


@pytest.mark.slow
def test_a_long_range_keeps_the_chunks_before_a_bad_day_and_resumes(project, capsys):
    write_days(project, range(5), USER_FEATURE | LIFETIME_COUNT_FEATURE).configure(job={"chunk_days": 2})
    project.write(f"events/{nth_day(4)}/part.csv", "ts,user,clicked\nsoon,a,0\n")
    with pytest.raises(RecmillError, match="column ts"):
        project.fg()
    assert f"Committed before the job stopped: 4 days from {DAY1} to {DAY4}" in capsys.readouterr().err
    write_day(project, 4)
    assert project.fg()["days"] == day_names(4)
    assert project.stored_columns()["ever"] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("path", LAYOUTS)
def test_an_interrupted_refit_resumes_with_its_fit(project, monkeypatch, path):
    features = USER_FEATURE | LIFETIME_COUNT_FEATURE | {"price": {"type": "raw", "normalizer": "minmax"}}
    write_days(project, range(4), features, path).fg()
    project.configure(job={"chunk_days": 2}, fit={"end": DAY2})
    with interrupted_before_commit(monkeypatch, DAY4):
        project.fg(refit=True)
    assert project.status()["days"][-1]["reason"] == "there is a newer fit of price"
    assert project.fg(refit=True)["days"] == [DAY4]
    assert project.manifest(DAY4).fit == project.manifest(DAY1).fit
    assert project.stored_columns()["price"][::2] == project.stored_columns()["ever"][::2] == [0, 1, 2, 3]
    assert len(project.fg(refit=True, dry_run=True)["days"]) == 4


def test_a_resumed_rebuild_takes_up_a_mended_side_table_and_another_fit(project, monkeypatch):
    project.write("users.csv", "user,age\na,30\n")
    source = {"path": "events/{dt}", "time": "ts", "joins": [{"path": "users.csv", "key": "user"}]}
    write_days(project, range(2)).configure(source=source, features={"age": {"type": "raw"}})
    with interrupted_before_commit(monkeypatch, DAY2):
        project.fg(refit=True)
    assert project.fg(refit=True, dry_run=True)["days"] == [DAY2]
    assert project.fg(f"fit.end={DAY1}", refit=True, dry_run=True)["days"] == [DAY1, DAY2]
    project.write("users.csv", "user,age\na,777\n")
    assert project.fg(refit=True, dry_run=True)["reasons"][DAY1] == "a side table has changed"
