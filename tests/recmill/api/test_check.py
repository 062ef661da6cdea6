"""`recmill check` finds mistakes and leaks from a sample, without Java and without writing anything."""

import inspect
import json
import os
import random
import re

import pyarrow as pa
import pytest
import yaml

from features.operators.base import SequenceSpec
from features.operators.registry import FEATURE_TYPES
from features.zch.policy import ZchSpec
from recmill import RecmillError
from recmill.api.check import check_pipeline
from tests.support.commands import recmill_in_fork
from tests.support.project import DAY1, DAY2, Project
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
        "stay alone predicts the label click almost perfectly",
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


def test_check_counts_missing_values_before_defaults_and_explains_a_one_day_history(tmp_path, capsys):
    project = Project(tmp_path).configure(
        source={"path": "events/{dt}", "joins": [{"path": "users.csv", "key": "user"}]},
        features={
            "price": {"type": "raw", "normalizer": "log1p"},
            "price_bucket": {"type": "raw", "input": "price", "boundaries": [2]},
            "user": {"type": "id", "hash_bucket_size": 8, "default": "guest"},
            "age": {"type": "raw"},
            "views": {"type": "count", "by": "user"},
        },
    )
    project.write(f"events/{DAY1}/log.csv", "user,price,clicked\na,1,1\nb,,0\n,3,0\n,4,1\n")
    project.write("users.csv", "user,age\nz,30\n")
    result = check_pipeline(project.load())
    missing = {name: result["features"][name]["missing"] for name in ("price", "price_bucket", "user", "age")}
    assert missing == {"price": 0.25, "price_bucket": 0.25, "user": 0.5, "age": 1}
    assert result["warnings"] == ["age is missing in every sampled row."]
    assert "covers 1 day, so there are no earlier days for views" in capsys.readouterr().err


def docstring_example(documented_class, language):
    return re.search(f"```{language}\n(.*?)```", inspect.cleandoc(documented_class.__doc__), re.DOTALL)[1]


def rows_for_docstring_examples(count):
    """Random rows with every column that the examples read."""
    rng = random.Random(0)
    words = ["tea", "jam", "mug"]
    return [
        {
            "ts": f"{rng.choice([DAY1, DAY2])}T{rng.randrange(24):02}:00:00",
            "clicked": rng.randrange(2),
            "user": rng.randrange(20),
            "item": rng.randrange(20),
            "position": rng.randrange(5),
            "category": rng.choice(words),
            "device": rng.choice(["phone", "tablet"]),
            "price": rng.uniform(1, 9),
            "list_price": 10,
            "tags": "|".join(rng.sample(["sale", "eco", "gift"], 2)),
            "tag_is_shown": rng.choice(["1|0", "0|1"]),
            "interests": f"{rng.choice(words[:2])}:0.7|mug:0.3",
            "topics": f"{rng.choice(words)}:2",
            "views_by_category_and_device": "tea^phone:1,tablet:2|jam^phone:3",
            "query": rng.choice(words),
            "title": " ".join(rng.sample(words, rng.randint(1, 2))),
            "recent_items": f"{rng.randrange(20)};{rng.randrange(20)}",
            "recent_seconds": f"{rng.randrange(60)};{rng.randrange(60)}",
        }
        for _ in range(count)
    ]


def test_every_feature_type_has_an_example_in_its_docstring_that_works(tmp_path):
    features = {}
    for type_name, feature_type in FEATURE_TYPES.items():
        example = yaml.safe_load(docstring_example(feature_type, "yaml"))["features"]
        assert type_name in [entry["type"] for entry in example.values()]
        features |= example
    for section in (SequenceSpec, ZchSpec):
        features |= yaml.safe_load(docstring_example(section, "yaml"))["features"]
    project = Project(tmp_path).configure(source={"path": "log.parquet", "time": "ts"}, features=features)
    write_feature_files(project)
    project.write("ops.py", docstring_example(FEATURE_TYPES["python"], "python"))
    project.write("log.parquet", pa.Table.from_pylist(rows_for_docstring_examples(300)))
    assert check_pipeline(project.load())["warnings"] == []
