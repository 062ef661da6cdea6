"""Which days a pass commits when they have no rows, or their rows have moved or expired."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.spark_jobs.daily_logs import write_days
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, hash_key


def test_a_folder_without_rows_is_an_error_and_a_day_that_where_empties_is_done(project):
    write_days(project, range(2)).write(f"events/{DAY3}/part.csv", "user,ts,price,clicked\n")
    with pytest.raises(RecmillError, match=f"No rows for {DAY3}.*source.gaps"):
        project.fg()
    assert project.fg("source.where=price = 0", end=DAY2)["days"] == [DAY1, DAY2]
    assert project.manifest(DAY2).rows == 0


@pytest.mark.parametrize("zone", ["America/New_York", pytest.param("Asia/Tokyo", marks=pytest.mark.slow)])
def test_a_rebuild_in_another_time_zone_doubles_no_row(project, zone):
    project.write("log.parquet", {"ts": DAY1_START + 3600 * np.arange(20, 51), "user": range(31), "clicked": [1] * 31})
    project.configure(source={"path": "log.parquet", "time": "ts"}).fg()
    project.fg(f"source.timezone={zone}", rebuild=True)
    assert project.stored_columns()["user__key"] == list(map(hash_key, range(31)))


def test_a_rebuild_keeps_days_that_the_source_has_expired(project):
    project.configure(source={"path": "log.csv", "time": "ts"}).write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n")
    project.fg()
    project.write("log.csv", f"ts,user,clicked\n{DAY2},b,1\n")
    project.fg(rebuild=True)
    assert project.stored_columns()["user__key"] == [hash_key("a"), hash_key("b")]
