import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import recmill
from features.runtime.errors import RecmillError
from tests.support.project import DAY1, hash_key
from tests.support.simulated.market import STATELESS, random_rows, write_feature_files


@pytest.mark.parametrize(("seed", "form"), list(enumerate(["csv", "json", "parquet"])))
def test_spark_and_the_process_agree_on_every_operator(project, monkeypatch, seed, form):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("features.io.splits.SPLIT_BYTES", 9000)
    write_feature_files(project)
    rows = random_rows(seed, 300)
    table = pa.Table.from_pylist(rows)
    project.write("log", table if form == "parquet" else "\n".join(map(json.dumps, rows)))
    if form == "csv":
        csv.write_csv(table, project.folder / "log")
    project.configure(source={"path": "log", "time": "ts"}, features=STATELESS).fg()

    stored, expected = project.rows(), recmill.transform(STATELESS, table).to_pydict()
    assert {name: stored[name] for name in expected} == expected
    assert all(len(set(map(str, values))) > 1 for values in expected.values())
    assert "band" not in stored

    day, owners = project.rows(DAY1), project.owners(DAY1, "item")
    assert list(project.manifest(DAY1).maps) == ["user", "item", "liking"]
    assert hash_key(29) in owners  # which only `other` has
    for name in ("item", "other", "trail"):
        keys, found = (np.array(leaves(day[column])) for column in (f"{name}__key", name))
        assert (owners[found] == keys).all()

    project.write("words.txt", "jam\ntea\n")
    project.write("operators.py", (project.folder / "operators.py").read_text().replace("1 - ", ""))
    with pytest.raises(RecmillError, match="features.words, features.cheaper"):
        project.fg()


def leaves(values):
    return [
        leaf for each in values for leaf in (leaves(each) if isinstance(each, list) else [each]) if leaf is not None
    ]


def test_json_objects_are_maps_and_a_decimal_mark_can_be_stated(project):
    project.write(f"events/{DAY1}/log.csv", "user;price;clicked\n1;1,234;1\n2;1.234;0\n")
    project.write("users.json", '{"user": 1, "m": {"1": 0.5, "x": 2}}\n{"user": 2, "m": {"x": 3}}')
    features = {"price": {"type": "raw"}, "own": {"type": "lookup", "input": ["m", "user"], "default": -1}}
    source = {"path": "events/{dt}", "decimal": ",", "joins": [{"path": "users.json", "key": "user"}]}
    project.configure(source=source, features=features, labels={"dear": "price > 2"}).fg()
    assert [project.rows()[name] for name in ("price", "own", "dear")] == [
        pytest.approx([1.234, 1234]),
        [0.5, -1],
        [0, 1],
    ]
