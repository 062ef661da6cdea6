import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import csv

from features.operators.registry import FEATURE_TYPES
from recmill import RecmillError
from recmill.api.check import check_pipeline
from recmill.drafting.from_sample import draft_pipeline
from tests.support.commands import recmill_command
from tests.support.project import DAY1, MIDNIGHT, Project
from tests.support.simulated.market import STATELESS, random_rows, write_feature_files


def messy_table():
    rng = np.random.default_rng(0)
    liked = rng.integers(2, size=400)
    return pa.table(
        {
            "Event Id": [f"e{n}" for n in range(400)],
            "userid": rng.integers(30, size=400),
            "film": [f"{n:04d}" for n in rng.integers(20, size=400)],
            "genres": ["|".join(rng.choice(list("abcde"), 2)) for _ in range(400)],
            "price (€)": rng.random(400).round(2) * 50,
            "country": ["de"] * 400,
            "watch_time": liked * (1 + rng.random(400)),
            "like": pa.array(liked, mask=rng.random(400) < 0.05),
            "is_shared": rng.integers(2, size=400),
            "created at": MIDNIGHT + rng.integers(3 * 86_400, size=400),
        }
    )


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_a_draft_finds_what_each_column_is(tmp_path, form):
    project, table = Project(tmp_path), messy_table()
    path = project.write("my data", table if form == "parquet" else "\n".join(map(json.dumps, table.to_pylist())))
    if form == "csv":
        csv.write_csv(table, path, csv.WriteOptions(delimiter=";"))
    with pytest.raises(RecmillError, match="exists already"):
        draft_pipeline(str(path), project.path, None, None)
    project.path.unlink()
    result = draft_pipeline(str(path), project.path, None, None)
    assert (result["label"], result["time"]) == ("like", "created at")
    features = project.load().data.features
    assert {name: f.type for name, f in features.items()} == {
        "userid": "id",
        "film": "id",
        "genres": "id",
        "price": "raw",
    }
    assert features["genres"].separator == "|"
    assert "left out, as it all but equals the label" in project.path.read_text()
    assert check_pipeline(project.load())["warnings"] == []


@pytest.mark.parametrize("header", [True, False])
def test_a_draft_runs(project, header):
    table = messy_table() if header else messy_table().select(["price (€)", "like"])
    csv.write_csv(table, project.folder / "log.csv", csv.WriteOptions(include_header=header))
    project.path.unlink()
    draft_pipeline(str(project.folder / "log.csv"), project.path, None, None)
    project.fg(day=None if header else DAY1)
    result = project.train()
    assert result["trained_rows"] + result["eval_rows"] == len(table["like"].drop_null())


def test_check_needs_no_java_warns_of_a_leak_and_writes_nothing(tmp_path):
    project, rows = Project(tmp_path), random_rows(0, 300)
    write_feature_files(project)
    project.write(
        "log.parquet", pa.Table.from_pylist([row | {"stay": row["clicked"] * n} for n, row in enumerate(rows, 1)])
    )
    extra = {
        "stay": {"type": "raw", "quantiles": 8},
        "unique": {"type": "id", "input": "ts", "zch": {"size": 16}},
        "keen": {"type": "rate", "input": "click", "by": "ts", "quantiles": 4},
        "seen": {"type": "history", "input": "item", "by": "user"},
    }
    project.configure(
        source={"path": "log.parquet", "time": "ts", "where": "user is not null"}, features=STATELESS | extra
    )
    before, done = (
        set(tmp_path.iterdir()),
        recmill_command("check", project.path, "--json", env=os.environ | {"PATH": "", "JAVA_HOME": ""}),
    )
    result = json.loads(done.stdout)
    assert result["rows"] == sum(row["user"] is not None for row in rows)
    assert [warning.split(" (")[0].split(" in the")[0] for warning in result["warnings"]] == [
        "stay all but equals label click",
        f"unique has {result['features']['unique']['distinct']} ids",
    ]
    assert 0 < result["features"]["seen"]["missing"] < 1
    assert set(tmp_path.iterdir()) == before


def test_check_finds_mistakes_and_asks_spark_only_for_what_arrow_lacks(project):
    project.write(f"events/{DAY1}/log.csv", "user,price,clicked\nab,1,1\nb,2,0\nc,dear,0\n")
    project.write("users.csv", "user,age\nb,1\nb,2\n")
    assert check_pipeline(project.load("source.where=user rlike '^.$' and clicked < 5"))["rows"] == 2
    price = "features.price={type: raw}"
    assert "1 bad row" in check_pipeline(project.load(price, "source.max_rejects=0.5"))["warnings"][0]
    for override, message in [
        (price, 'log.csv, column price: .*"dear", line 4'),
        ("source.joins=[{path: users.csv, key: user}]", 'key "b" is on several rows'),
        ("labels.click=nosuch(user)", "labels.click: .*nosuch"),
        ("labels.click=clicked + 1", "must be 0 or 1"),
        ("model.hiden=[8]", 'Did you mean "hidden"'),
    ]:
        with pytest.raises(RecmillError, match=message):
            check_pipeline(project.load(override))


def test_the_examples_in_the_docs_cover_every_type_and_work(tmp_path):
    page = (Path(__file__).parents[2] / "docs/features.md").read_text()
    example, code = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("yaml", "python"))
    project = Project(tmp_path).configure(source={"path": "log.parquet", "time": "ts"}, **yaml.safe_load(example))
    write_feature_files(project)
    project.write("operators.py", code), project.write("log.parquet", pa.Table.from_pylist(random_rows(0, 300)))
    assert {feature.type for feature in project.load().data.features.values()} == set(FEATURE_TYPES)
    assert check_pipeline(project.load())["warnings"] == []


def test_a_draft_of_an_untidy_export_passes_its_check(tmp_path):
    rows = [f"1/3/2025,{n % 7},{'?' if n == 3 else n / 8},{'NA' if n == 5 else n % 2}\n" for n in range(60)]
    project = Project(tmp_path)
    project.path.unlink()
    path = project.write("log.csv", "Report,,,\n,,,\ndate,visitorid,price,click\n" + "".join(rows))
    assert draft_pipeline(str(path), project.path, None, None)["features"] == ["visitorid"]
    assert all(hint in project.path.read_text() for hint in ('numbers and "?"', "source.time_format", "type: id, zch"))
    assert check_pipeline(project.load())["rows"] == 59
