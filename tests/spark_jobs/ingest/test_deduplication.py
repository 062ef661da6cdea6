"""`unique:` drops events that are delivered twice."""

import pytest

from tests.spark_jobs.hourly_logs import HOURLY_SOURCE, write_hours
from tests.support.project import DAY1, DAY1_START, DAY2


@pytest.mark.slow
def test_redelivered_events_are_dropped_and_counted_also_across_midnight(project, tmp_path_factory):
    features = {"user": {"type": "id", "zch": {"size": 64}}, "n": {"type": "count", "by": "user", "refresh": "event"}}
    write_hours(write_hours(project, DAY1), DAY2).configure(source=HOURLY_SOURCE | {"keep": "event"}, features=features)
    header = "ts,event,user,clicked\n"
    events = project.folder / "events"
    project.write(f"events/dt={DAY2}/hour=09/nameless.csv", header + f"{DAY1_START + 86_400},,1,1\n" * 2)
    clean = project.copy_to(tmp_path_factory.mktemp("clean"))
    for origin, target in ((f"{DAY1}/hour=03", f"{DAY1}/hour=04"), (f"{DAY1}/hour=23", f"{DAY2}/hour=00")):
        project.write(f"events/dt={target}/retry.csv", (events / f"dt={origin}/part.csv").read_text())
    project.configure(unique="event")
    assert [project.fg(day=day)["duplicates"] for day in (DAY1, DAY2)] == [5, 5]
    assert project.status()["days"][1]["duplicates"] == 5
    clean.fg()
    assert project.stored_columns() == clean.stored_columns()
    assert project.fg(rebuild=True)["duplicates"] == 10 and project.stored_columns() == clean.stored_columns()
