"""Scheduled, backfilled and triggered DAG runs agree on which day they are for."""

import runpy
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

day_of_run = runpy.run_path(str(Path(__file__).parents[2] / "airflow_dags/recmill_airflow/days.py"))["day_of_run"]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Shanghai", "America/Los_Angeles"])
def test_every_kind_of_run_agrees_on_its_day(zone):
    def march(day, hour=0):
        return datetime(2025, 3, day, hour, tzinfo=ZoneInfo(zone)).astimezone(UTC)

    # Each run is (day_param, logical_date, run_after).
    runs = {
        "scheduled": (None, march(9), march(10)),  # the clocks change in Los Angeles on the 9th
        "backfill": (None, march(9), march(28, 11)),
        "by its date on the command line": (None, datetime(2025, 3, 9, tzinfo=UTC), march(28, 11)),
        "by a click on the next day": (None, march(10, 15), march(10, 15)),
        "without a logical date": (None, None, march(10, 15)),
        "named": ("2025-03-09", march(28, 11), march(28, 11)),
    }
    assert {kind: str(day_of_run(*run, zone)) for kind, run in runs.items()} == dict.fromkeys(runs, "2025-03-09")
