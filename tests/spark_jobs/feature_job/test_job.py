"""The feature job's cost in Spark jobs, and its warnings."""

import json

import numpy as np

from tests.support.project import DAY1, DAY1_START, DAY2


def test_many_days_cost_no_more_spark_jobs_than_one(project, spark):
    def count_spark_jobs(name, day_count):
        project.write(
            f"{name}.parquet",
            {"ts": DAY1_START + 86_400 * (np.arange(60) % day_count), "user": range(60), "clicked": [1] * 60},
        )
        spark.sparkContext.setJobGroup(name, name)
        assert len(project.fg(f"source={{path: {name}.parquet, time: ts}}", f"store={name}")["days"]) == day_count
        return len(spark.sparkContext.statusTracker().getJobIdsForGroup(name))

    assert 0 < count_spark_jobs("many", 30) <= count_spark_jobs("one", 1)


def test_a_vanished_column_and_a_changed_side_table_are_warned_of(project, capsys):
    project.write("log/1.json", (json.dumps({"ts": DAY1, "user": 1, "clicked": 1, "price": 2}) + "\n") * 10)
    project.write("log/2.json", json.dumps({"ts": DAY2, "user": 1, "clicked": 1, "cost": 2}))
    project.write("users.csv", "user,age\n1,30\n")
    source = {"path": "log", "time": "ts", "joins": [{"path": "users.csv", "key": "user"}]}
    project.configure(source=source, features={"price": {"type": "raw"}, "age": {"type": "raw"}}).fg()
    project.write("users.csv", "user,age\n1,31\n")
    project.fg()
    printed = capsys.readouterr().err
    assert f"column price has no value on {DAY2}" in printed
    assert "a side table has changed" in printed
