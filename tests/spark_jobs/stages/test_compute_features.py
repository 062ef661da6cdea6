"""Partitions hold the same features as `recmill.transform` computes in process."""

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
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, DAY4, Project, hash_key
from tests.support.simulated.market import STATELESS_FEATURES, random_rows, write_feature_files
from tests.support.zch_oracle import assert_torchrec_agrees

FEATURES = {
    "user": {"type": "id", "zch": {"size": 48, "buckets": 4, "min_count": 2}},
    "pair": {"type": "combo", "input": ["user", "tags"], "separator": "|", "zch": {"size": 256}},
    "brand": {"type": "id", "hash_bucket_size": 50},
    "price": {"type": "raw", "normalizer": "log1p"},
}


def write_shop(project, form="csv"):
    """Four days in one file, not in order of time, with a side table that lacks some items. Returns the rows kept."""
    rng = np.random.default_rng(0)
    day = rng.integers(4, size=600)
    events = pa.table(
        {
            "n": np.arange(600),
            "ts": DAY1_START + day * 86_400 + rng.integers(50, size=600),
            "user": rng.integers(40, size=600) + 15 * day,
            "item": [f"{item:03d}" for item in rng.integers(12, size=600)],
            "price": pa.array(rng.random(600).round(3), mask=rng.random(600) < 0.1),
            "clicked": rng.integers(2, size=600),
        }
    )
    items = {f"{n:03d}": {"brand": f"b{n % 3}", "tags": "|".join("xyz"[: n % 4])} for n in range(10)}
    project.write(
        "items.csv",
        "item,brand,tags\n"
        + "".join(f"{item},{attributes['brand']},{attributes['tags']}\n" for item, attributes in items.items()),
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


@pytest.mark.parametrize("form", ["csv", *(pytest.param(form, marks=pytest.mark.slow) for form in ("json", "parquet"))])
def test_partitions_equal_the_features_computed_in_process(project, form):
    rows = sorted(write_shop(project, form), key=lambda row: (row["ts"], row["n"]))
    result = project.fg()
    assert (result["days"], result["rows"]) == ([DAY1, DAY2, DAY3, DAY4], len(rows))
    stored = project.stored_columns()
    expected = recmill.transform(FEATURES, rows).to_pydict()
    assert {name: stored[name] for name in expected} == expected
    assert list(map(int, stored["n"])) == [row["n"] for row in rows]
    assert stored["click"] == [row["clicked"] for row in rows]
    assert [time.timestamp() for time in stored["__time"]] == [row["ts"] for row in rows]
    assert [str(time.date()) for time in stored["__time"]] == stored["dt"]
    assert len(set(stored["__row_id"])) == len(rows)
    assert min(assert_torchrec_agrees(project, "user")) > 0

    manifest = project.manifest(DAY2)
    day2_rows = project.stored_columns(DAY2)
    assert manifest.rows == len(day2_rows["n"]) < manifest.source_rows
    assert manifest.columns["brand"].missing == day2_rows["brand"].count(None) > 0
    assert manifest.columns["click"].sum == sum(day2_rows["click"])
    assert manifest.columns["user"].unknown == sum(row % 12 == 11 for row in day2_rows["user"])


@pytest.mark.slow
def test_a_range_equals_day_by_day_and_any_parallelism(project, spark, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 3000)
    monkeypatch.setattr(partition_writer, "FILE_ROWS", 50)
    other = Project(tmp_path_factory.mktemp("other"))
    write_shop(project)
    write_shop(other)
    project.fg()
    monkeypatch.setattr(side_join, "MAX_BROADCAST_BYTES", 0)  # joins by shuffle, in five tasks
    monkeypatch.setattr("spark_jobs.runtime.tasks.BYTES_PER_TASK", 4000)
    spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")
    try:
        other.fg(day=DAY1)
        other.fg(day=DAY2)
        other.fg()
    finally:
        spark.conf.unset("spark.sql.autoBroadcastJoinThreshold")
    assert len(project.manifest(DAY1).files) > 1
    assert sum(project.manifest(day).maps["user"].evicted for day in (DAY3, DAY4)) > 0
    assert project.stored_columns() == other.stored_columns()
    for day in (DAY1, DAY2, DAY3, DAY4):
        in_one_job = project.manifest(day)
        day_by_day = other.manifest(day)
        assert (in_one_job.content_fingerprint, in_one_job.maps["pair"].fingerprint) == (
            day_by_day.content_fingerprint,
            day_by_day.maps["pair"].fingerprint,
        )
    assert spark.read.parquet(str(other.folder / "store/features")).count() == len(other.stored_columns()["n"])


def leaves(values):
    """The values of nested lists as one flat list, without nulls."""
    return [
        leaf for value in values for leaf in (leaves(value) if isinstance(value, list) else [value]) if leaf is not None
    ]


@pytest.mark.parametrize(
    ("seed", "form"),
    [pytest.param(0, "csv", marks=pytest.mark.slow), pytest.param(1, "json", marks=pytest.mark.slow), (2, "parquet")],
)
def test_spark_and_the_process_agree_on_every_operator(project, monkeypatch, seed, form):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("features.io.splits.SPLIT_BYTES", 9000)
    write_feature_files(project)
    rows = random_rows(seed, 300)
    table = pa.Table.from_pylist(rows)
    project.write("log", table if form == "parquet" else "\n".join(map(json.dumps, rows)))
    if form == "csv":
        csv.write_csv(table, project.folder / "log")
    project.configure(source={"path": "log", "time": "ts"}, features=STATELESS_FEATURES).fg()

    stored = project.stored_columns()
    expected = recmill.transform(STATELESS_FEATURES, table).to_pydict()
    assert {name: stored[name] for name in expected} == expected
    assert all(len(set(map(str, values))) > 1 for values in expected.values())
    assert "band" not in stored

    day1_rows = project.stored_columns(DAY1)
    row_keys = project.zch_row_keys(DAY1, "item")
    assert list(project.manifest(DAY1).maps) == ["user", "item", "liking"]
    assert hash_key(29) in row_keys  # which only `other` has
    for name in ("item", "other", "trail"):
        keys, table_rows = (np.array(leaves(day1_rows[column])) for column in (f"{name}__key", name))
        assert (row_keys[table_rows] == keys).all()

    project.write("words.txt", "jam\ntea\n")
    project.write("operators.py", (project.folder / "operators.py").read_text().replace("1 - ", ""))
    with pytest.raises(RecmillError, match="features.words, features.cheaper"):
        project.fg()


def test_a_feature_is_a_list_in_every_file_once_it_is_in_one(project):
    project.write_events(DAY1, user=["a", None])
    project.write_events(DAY2, user=["a\x1db"])
    project.fg()
    project.write_events(DAY3, user=["b"])
    project.fg()
    assert project.stored_columns()["user__key"] == [
        [hash_key("a")],
        [],
        [hash_key("a"), hash_key("b")],
        [hash_key("b")],
    ]
