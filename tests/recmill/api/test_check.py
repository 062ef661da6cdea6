"""`recmill check` finds mistakes and leaks from a sample, without Java and without writing anything."""

import json
import os
import re

import pyarrow as pa
import pytest
import yaml

from features.operators.registry import FEATURE_TYPES
from recmill import RecmillError
from recmill.api.check import check_pipeline
from tests.support.commands import recmill_in_fork
from tests.support.paths import ROOT
from tests.support.project import DAY1, Project
from tests.support.simulated.market import STATELESS_FEATURES, random_rows, write_feature_files


def test_check_needs_no_java_warns_of_a_leak_and_writes_nothing(tmp_path):
    project = Project(tmp_path)
    rows = random_rows(0, 300)
    write_feature_files(project)
    project.write(
        "log.parquet", pa.Table.from_pylist([row | {"stay": row["clicked"] * n} for n, row in enumerate(rows, 1)])
    )
    extra_features = {
        "stay": {"type": "raw", "quantiles": 8},
        "unique": {"type": "id", "input": "ts", "zch": {"size": 16}},
        "keen": {"type": "rate", "input": "click", "by": "ts", "quantiles": 4},
        "seen": {"type": "history", "input": "item", "by": "user"},
    }
    project.configure(
        source={"path": "log.parquet", "time": "ts", "where": "user is not null"},
        features=STATELESS_FEATURES | extra_features,
    )
    files_before = set(tmp_path.iterdir())
    process = recmill_in_fork("check", project.path, "--json", env=os.environ | {"PATH": "", "JAVA_HOME": ""})
    result = json.loads(process.stdout)
    assert result["rows"] == sum(row["user"] is not None for row in rows)
    assert [warning.split(" (")[0].split(" in the")[0] for warning in result["warnings"]] == [
        "stay all but equals label click",
        f"unique has {result['features']['unique']['distinct']} ids",
    ]
    assert 0 < result["features"]["seen"]["missing"] < 1
    assert set(tmp_path.iterdir()) == files_before


def test_check_finds_mistakes_and_asks_spark_only_for_what_arrow_lacks(project):
    project.write(f"events/{DAY1}/log.csv", "user,price,clicked\nab,1,1\nb,2,0\nc,dear,0\n")
    project.write("users.csv", "user,age\nb,1\nb,2\n")
    assert check_pipeline(project.load("source.where=user rlike '^.$' and clicked < 5"))["rows"] == 2
    price_feature = "features.price={type: raw}"
    assert "1 bad row" in check_pipeline(project.load(price_feature, "source.max_rejects=0.5"))["warnings"][0]
    for override, message in [
        (price_feature, 'log.csv, column price: .*"dear", line 4'),
        ("source.joins=[{path: users.csv, key: user}]", 'key "b" is on several rows'),
        ("labels.click=nosuch(user)", "labels.click: .*nosuch"),
        ("labels.click=clicked + 1", "must be 0 or 1"),
        ("model.hiden=[8]", 'Did you mean "hidden"'),
    ]:
        with pytest.raises(RecmillError, match=message):
            check_pipeline(project.load(override))


def test_the_examples_in_the_docs_cover_every_type_and_work(tmp_path):
    page = (ROOT / "docs/features.md").read_text()
    example, code = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("yaml", "python"))
    project = Project(tmp_path).configure(source={"path": "log.parquet", "time": "ts"}, **yaml.safe_load(example))
    write_feature_files(project)
    project.write("operators.py", code)
    project.write("log.parquet", pa.Table.from_pylist(random_rows(0, 300)))
    assert {feature.type for feature in project.load().data.features.values()} == set(FEATURE_TYPES)
    assert check_pipeline(project.load())["warnings"] == []
