import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import recmill
from features.io import splits
from features.runtime.errors import RecmillError
from spark_jobs.ingest import side_join
from spark_jobs.stages import partition_writer
from tests.support.project import DAY1, DAY2, DAY3, DAY4, MIDNIGHT, Project, hash_key
from tests.support.zch_oracle import assert_torchrec_agrees

FEATURES = {
    "user": {"type": "id", "zch": {"size": 48, "buckets": 4, "min_count": 2}},
    "pair": {"type": "combo", "input": ["user", "tags"], "separator": "|", "zch": {"size": 256}},
    "brand": {"type": "id", "hash_bucket_size": 50},
    "price": {"type": "raw", "normalizer": "log1p"},
}


def shop(project, form="csv"):
    """Four days in one file, not in order of time, with a side table that lacks some items."""
    rng = np.random.default_rng(0)
    day = rng.integers(4, size=600)
    events = pa.table(
        {
            "n": np.arange(600),
            "ts": MIDNIGHT + day * 86_400 + rng.integers(50, size=600),
            "user": rng.integers(40, size=600) + 15 * day,
            "item": [f"{item:03d}" for item in rng.integers(12, size=600)],
            "price": pa.array(rng.random(600).round(3), mask=rng.random(600) < 0.1),
            "clicked": rng.integers(2, size=600),
        }
    )
    items = {f"{n:03d}": {"brand": f"b{n % 3}", "tags": "|".join("xyz"[: n % 4])} for n in range(10)}
    project.write(
        "items.csv", "item,brand,tags\n" + "".join(f"{k},{v['brand']},{v['tags']}\n" for k, v in items.items())
    )
    if form == "csv":
        csv.write_csv(events, project.folder / "events")
    else:
        lines = "\n".join(map(json.dumps, events.to_pylist())).encode()
        project.write("events", events if form == "parquet" else gzip.compress(lines))
    source = {
        "path": "events",
        "time": "ts",
        "where": "n % 7 > 0",
        "keep": "n",
        "joins": [{"path": "items.csv", "key": "item"}],
    }
    project.configure(source=source, features=FEATURES)
    return [row | items.get(row["item"], {}) for row in events.to_pylist() if row["n"] % 7]


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_partitions_equal_the_features_computed_in_process(project, form):
    rows = sorted(shop(project, form), key=lambda row: (row["ts"], row["n"]))
    result = project.fg()
    assert (result["days"], result["rows"]) == ([DAY1, DAY2, DAY3, DAY4], len(rows))
    stored, expected = project.rows(), recmill.transform(FEATURES, rows).to_pydict()
    assert {name: stored[name] for name in expected} == expected
    assert list(map(int, stored["n"])) == [row["n"] for row in rows]
    assert stored["click"] == [row["clicked"] for row in rows]
    assert [time.timestamp() for time in stored["__time"]] == [row["ts"] for row in rows]
    assert [str(time.date()) for time in stored["__time"]] == stored["dt"]
    assert len(set(stored["__row_id"])) == len(rows)
    assert min(assert_torchrec_agrees(project, "user")) > 0

    manifest, day = project.manifest(DAY2), project.rows(DAY2)
    assert manifest.rows == len(day["n"]) < manifest.source_rows
    assert manifest.columns["brand"].missing == day["brand"].count(None) > 0
    assert manifest.columns["click"].sum == sum(day["click"])
    assert manifest.columns["user"].unknown == sum(row % 12 == 11 for row in day["user"])


def test_a_range_equals_day_by_day_and_any_parallelism(project, spark, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 3000)
    monkeypatch.setattr(partition_writer, "FILE_ROWS", 50)
    other = Project(tmp_path_factory.mktemp("other"))
    shop(project), shop(other)
    project.fg()
    monkeypatch.setattr(side_join, "MAX_BROADCAST_BYTES", 0)  # joins by shuffle, in five tasks
    monkeypatch.setattr("spark_jobs.runtime.tasks.BYTES_PER_TASK", 4000)
    spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")
    try:
        other.fg(day=DAY1), other.fg(day=DAY2), other.fg()
    finally:
        spark.conf.unset("spark.sql.autoBroadcastJoinThreshold")
    assert len(project.manifest(DAY1).files) > 1
    assert sum(project.manifest(day).maps["user"].evicted for day in (DAY3, DAY4)) > 0
    assert project.rows() == other.rows()
    for day in (DAY1, DAY2, DAY3, DAY4):
        ours, theirs = project.manifest(day), other.manifest(day)
        assert (ours.content_fingerprint, ours.maps["pair"].fingerprint) == (
            theirs.content_fingerprint,
            theirs.maps["pair"].fingerprint,
        )
    assert spark.read.parquet(str(other.folder / "store/features")).count() == len(other.rows()["n"])


def test_an_id_keeps_its_row_as_its_type_changes(project):
    project.configure(features={"user": {"type": "id", "zch": {"size": 4091, "buckets": 2, "min_count": 2}}})
    project.day(DAY1, user=pa.array([1, 1, 2, None], pa.int32()))
    project.day(DAY2, user=[3, 3, 1, 2])
    project.day(DAY3, user=["1", "2", "3", "4"])
    project.fg()
    first, second, third = (project.rows(day)["user"] for day in (DAY1, DAY2, DAY3))
    unknown = {user: (hash_key(user) % 2 + 1) * 2046 - 1 for user in (2, 4)}
    assert first == [first[0], first[0], unknown[2], None]
    assert third == [first[0], second[3], second[0], unknown[4]]
    assert project.owners(DAY3, "user")[third[:3]].tolist() == [hash_key(1), hash_key(2), hash_key(3)]


def test_a_table_of_several_parts_is_carried_through_days_without_its_ids(project):
    project.configure(features={"user": {"type": "id", "zch": {"size": 2**21 + 2**16, "buckets": 33}}})
    project.day(DAY1, user=list(range(300)))
    project.fg()
    project.day(DAY2, user=pa.array([None, None], pa.int64()))
    project.fg()
    assert len(project.manifest(DAY2).maps["user"].layout.parts) == 2
    assert project.owners(DAY2, "user")[project.rows(DAY1)["user"]].tolist() == list(map(hash_key, range(300)))


def test_the_folder_decides_the_day_of_a_straggler(project):
    project.configure(source={"path": "events/{dt}", "time": "ts"}).day(
        DAY2, user=[1, 2], ts=[MIDNIGHT + 90_000, MIDNIGHT]
    )
    assert project.fg()["days"] == [DAY2]
    assert project.rows(DAY2)["user__key"] == [hash_key(2), hash_key(1)]


def test_rows_without_a_time_take_the_day_given(project):
    project.configure(source={"path": "log.tsv", "columns": ["clicked", "user"]}).write("log.tsv", "1\tb\n0\ta\n")
    with pytest.raises(RecmillError, match="have no day.*--date"):
        project.fg()
    project.fg(day=DAY2)
    assert project.rows(DAY2)["user__key"] == [hash_key("b"), hash_key("a")]


def test_reruns(project):
    project.day(DAY1, user=["a", "b"])
    project.day(DAY2, user=["c", "a"])
    project.fg()
    before = project.snapshot()
    assert project.fg()["days"] == project.fg(day=DAY1)["days"] == []

    project.day(DAY1, user=["a", "b", "z"])
    with pytest.raises(RecmillError, match=r"(?s)changed since .*: features.user\..*--rebuild"):
        project.fg("features.user.default=nobody")
    assert project.snapshot() == before

    assert project.fg(day=DAY1)["days"] == [DAY1]
    assert (project.manifest(DAY1).number, project.manifest(DAY2).number) == (2, 1)
    assert project.rows()["user__key"] == list(map(hash_key, "abzca"))
    assert_torchrec_agrees(project, "user")

    project.fg("source.where=user = 'b'", rebuild=True)
    assert project.rows()["user__key"] == [hash_key("b")]
    assert project.manifest(DAY2).rows == 0


def test_a_file_that_grows_gives_new_days_and_the_rest_of_old_ones(project):
    project.configure(source={"path": "log.csv", "time": "ts"})
    project.write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n")
    project.fg()
    project.write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n{DAY1},b,1\n{DAY2},c,0\n")
    assert project.fg()["days"] == [DAY1, DAY2]
    assert project.rows()["user__key"] == list(map(hash_key, "abc"))


def test_a_feature_is_a_list_in_every_file_once_it_is_in_one(project):
    project.day(DAY1, user=["a", None])
    project.day(DAY2, user=["a\x1db"])
    project.fg()
    project.day(DAY3, user=["b"])
    project.fg()
    assert project.rows()["user__key"] == [[hash_key("a")], [], [hash_key("a"), hash_key("b")], [hash_key("b")]]


def test_joins_by_two_columns_and_through_another_join(project):
    project.day(DAY1, item=[1, 1, 2, None], shop=["x", "y", "x", "x"], size=[0, 0, 0, 0])
    project.write("offers.parquet", {"id": ["1", "1", None, None], "shop": list("xyxx"), "maker": [7.0, 8, 9, 9]})
    project.write("makers.json", '{"maker": 7, "size": 3, "lands": ["de", "fr"]}\n{"maker": 8, "size": 10.5}\n')
    joins = [
        {"path": "offers.parquet", "key": {"item": "id", "shop": "shop"}},
        {"path": "makers.json", "key": "maker", "prefix": "m_"},
    ]
    features = {"m_size": {"type": "raw", "default": -1}, "m_lands": {"type": "id", "vocab_list": ["de", "fr"]}}
    project.configure(
        source={"path": "events/{dt}", "joins": joins}, features=features, labels={"big": "coalesce(m_size > 9, false)"}
    )
    project.fg()
    rows = project.rows()
    assert (rows["m_size"], rows["m_lands"], rows["big"]) == ([3, 10.5, -1, -1], [[2, 3], [], [], []], [0, 1, 0, 0])


def test_a_catalog_table_and_a_spark_data_source(project, spark):
    spark.createDataFrame(
        [(DAY1, 7, True), (DAY2, 8, False)], "ts string, user int, clicked boolean"
    ).createOrReplaceTempView("log")
    project.write("users.csv", "user#age\n7#30\n")
    users = {"path": "users.csv", "format": "csv", "options": {"header": True, "sep": "#"}, "key": "user"}
    project.configure(source={"table": "log", "time": "ts", "joins": [users]}, features={"age": {"type": "raw"}})
    project.fg()
    assert [project.rows()[name] for name in ("age", "click", "dt")] == [[30, 0], [1, 0], [DAY1, DAY2]]


def test_many_days_cost_no_more_spark_jobs_than_one(project, spark):
    def jobs(name, days):
        project.write(
            f"{name}.parquet",
            {"ts": MIDNIGHT + 86_400 * (np.arange(60) % days), "user": range(60), "clicked": [1] * 60},
        )
        spark.sparkContext.setJobGroup(name, name)
        assert len(project.fg(f"source={{path: {name}.parquet, time: ts}}", f"store={name}")["days"]) == days
        return len(spark.sparkContext.statusTracker().getJobIdsForGroup(name))

    assert 0 < jobs("many", 30) <= jobs("one", 1)


def test_nan_is_missing_in_an_expression(project):
    project.day(DAY1, user=[1, 2, 3], watch=[1.0, float("nan"), 9.0])
    project.fg("source.where=watch > 5")
    assert project.rows()["user__key"] == [hash_key(3)]


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
def test_a_rebuild_in_another_time_zone_doubles_no_row(project, zone):
    project.write("log.parquet", {"ts": MIDNIGHT + 3600 * np.arange(20, 51), "user": range(31), "clicked": [1] * 31})
    project.configure(source={"path": "log.parquet", "time": "ts"}).fg()
    project.fg(f"source.timezone={zone}", rebuild=True)
    assert project.rows()["user__key"] == list(map(hash_key, range(31)))


def test_a_rebuild_keeps_days_that_the_source_has_expired(project):
    project.configure(source={"path": "log.csv", "time": "ts"}).write("log.csv", f"ts,user,clicked\n{DAY1},a,1\n")
    project.fg()
    project.write("log.csv", f"ts,user,clicked\n{DAY2},b,1\n")
    project.fg(rebuild=True)
    assert project.rows()["user__key"] == [hash_key("a"), hash_key("b")]


def test_warnings_of_a_vanished_column_and_a_changed_side_table(project, capsys):
    project.write("log/1.json", (json.dumps({"ts": DAY1, "user": 1, "clicked": 1, "price": 2}) + "\n") * 10)
    project.write("log/2.json", json.dumps({"ts": DAY2, "user": 1, "clicked": 1, "cost": 2}))
    project.write("users.csv", "user,age\n1,30\n")
    source = {"path": "log", "time": "ts", "joins": [{"path": "users.csv", "key": "user"}]}
    project.configure(source=source, features={"price": {"type": "raw"}, "age": {"type": "raw"}}).fg()
    project.write("users.csv", "user,age\n1,31\n")
    project.fg()
    said = capsys.readouterr().err
    assert f"column price has no value on {DAY2}" in said
    assert "a side table has changed" in said
