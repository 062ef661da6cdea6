"""A day is built only once every hour of every table has arrived."""

from datetime import date

import pytest

from features.quality.readiness import clock_hours
from features.runtime.errors import RecmillError
from recmill.api.readiness import readiness
from tests.spark_jobs.hourly_logs import HOURLY_SOURCE, write_hours
from tests.support.project import DAY1, DAY2, DAY3, Project


def readiness_of(project, day, *overrides, marker=None):
    """The day's state, or the reason if it is still waiting."""
    result = readiness(project.load(*overrides).data, date.fromisoformat(day), marker, 0)
    return result["reason"] if result["state"] == "waiting" else result["state"]


def test_one_missing_hour_of_24_stops_the_day_and_is_named(project, capsys):
    write_hours(write_hours(project.configure(source=HOURLY_SOURCE), DAY1), DAY2, hours={*range(24)} - {13})
    assert readiness_of(project, DAY2) == f"source has no files for hour 13 of {DAY2}"
    with pytest.raises(RecmillError, match=f"{DAY2} is not ready: source has no files for hour 13 of"):
        project.fg(start=DAY1, end=DAY2)
    assert not project.store.manifests()
    assert project.fg()["days"] == [DAY1] and "hour 13" in capsys.readouterr().err
    with pytest.raises(RecmillError, match="hour 13"):
        write_hours(project, DAY3).fg()
    assert project.fg(f"ready.gaps={DAY2}T13")["rows"] == 5 * 47


def test_every_hour_of_every_table_needs_its_marker(tmp_path):
    project = write_hours(write_hours(Project(tmp_path), DAY2), DAY2, folder="clicks", hours=range(1, 24))
    project.write(f"users/{DAY1}/part.csv", "user,age\n1,2\n")
    outcome = {"path": "clicks/dt={dt}/hour={hour}/*.csv", "time": "ts", "key": "event", "window": "1h"}
    source = HOURLY_SOURCE | {"joins": [{"path": "users/{dt}", "key": "user"}]}
    project.configure(source=source, ready="_SUCCESS", outcomes={"tap": outcome}, model={"type": "mmoe"})
    for hour in (4, 17):
        (tmp_path / f"events/dt={DAY2}/hour={hour:02d}/_SUCCESS").unlink()
    project.write(f"events/dt={DAY2}/_SUCCESS", "")
    assert readiness_of(project, DAY2).split("; ") == [
        f"source has no _SUCCESS for hours 04, 17 of {DAY2}",
        f"outcomes.tap has no files for hour 00 of {DAY2}",
        f"source.joins.0 has no _SUCCESS for {DAY1}",
    ]
    with pytest.raises(RecmillError, match="no _SUCCESS for hours 04, 17"):
        project.fg()
    for folder in (f"clicks/dt={DAY2}/hour=00", f"users/{DAY1}"):  # an hour without events has only its marker
        project.write(f"{folder}/_SUCCESS", "")
    assert readiness_of(write_hours(project, DAY2), DAY2) == "ready"
    assert "no _DONE" in readiness_of(project, DAY2, marker="_DONE")


def test_an_hours_file_may_have_a_marker_beside_it(tmp_path):
    project = Project(tmp_path).configure(source={"path": "log/{dt}-{hour}.csv"}, ready="_{dt}-{hour}.done")
    for hour in range(24):
        project.write(f"log/{DAY1}-{hour}.csv", "user,clicked\n1,1\n")
        project.write(f"log/_{DAY1 if hour != 5 else DAY2}-{hour}.done", "")
    assert readiness_of(project, DAY1) == f"source has no _{{dt}}-{{hour}}.done for hour 05 of {DAY1}"
    project.write(f"log/{DAY1}-24.csv", "user,clicked\n1,1\n")
    with pytest.raises(RecmillError, match="hours go from 00 to 23"):
        readiness_of(project, DAY1)


def test_a_day_has_the_hours_that_its_clocks_show():
    assert clock_hours(date(2025, 3, 30), "Europe/Berlin") == [0, 1, *range(3, 24)]
    assert (
        clock_hours(date(2025, 10, 26), "Europe/Berlin")
        == clock_hours(date(2025, 3, 1), "Asia/Kolkata")
        == [*range(24)]
    )
