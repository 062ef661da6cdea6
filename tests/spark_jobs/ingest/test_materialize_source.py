"""Tables that only Spark can read."""

import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY2


def test_a_catalog_table_is_joined_with_a_spark_data_source(project, spark):
    spark.createDataFrame(
        [(DAY1, 7, True), (DAY2, 8, False)], "ts string, user int, clicked boolean"
    ).createOrReplaceTempView("log")
    project.write("users.csv", "user#age\n7#30\n")
    users = {"path": "users.csv", "format": "csv", "options": {"header": True, "sep": "#"}, "key": "user"}
    project.configure(source={"table": "log", "time": "ts", "joins": [users]}, features={"age": {"type": "raw"}})
    project.fg()
    assert [project.stored_columns()[name] for name in ("age", "click", "dt")] == [[30, 0], [1, 0], [DAY1, DAY2]]


def test_a_table_format_is_refused_when_spark_would_read_it_as_parquet(project):
    project.write("lake/a.parquet", {"user": [1], "clicked": [1]})
    project.write("lake/_delta_log/0.json", "{}")
    with pytest.raises(RecmillError, match="lake is a Delta Lake table"):
        project.fg("source={path: lake, format: parquet, options: {}}", day=DAY1)
