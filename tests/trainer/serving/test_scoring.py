import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import recmill
from recmill import RecmillError
from recmill.api import commands
from tests.support.commands import recmill_command
from tests.support.project import DAY4
from trainer.tracking.registry import Registry


@pytest.fixture(scope="module")
def trained(built, tmp_path_factory):
    """A champion whose store and source are gone, the raw holdout, and the trainer's own score for each row."""
    project = built.copy_to(tmp_path_factory.mktemp("scoring") / "shop")
    scored = project.holdout_scores(project.train()).sort_by("__row_id")
    commands.promote(project.load())
    raw = pq.read_table(project.folder / f"events/{DAY4}")
    shutil.rmtree(project.folder / "store"), shutil.rmtree(project.folder / "events")
    (project.folder / "items.csv").unlink()
    return project, raw, scored["score"].to_numpy()


@pytest.fixture(scope="module")
def model(trained):
    return recmill.load_model("models:/test@champion", trained[0].load().tracking_uri)


def predict(project, source, target="out.parquet", model=None):
    commands.predict(project.load(), str(source), str(project.folder / target), model)
    return pq.read_table(project.folder / target)


@pytest.mark.parametrize("form", ["parquet", "csv", "json"])
def test_a_file_of_raw_rows_gets_the_trainers_own_scores(trained, form, monkeypatch):
    monkeypatch.setattr("features.io.text.BLOCK_BYTES", 10_000)
    project, raw, expected = trained
    path = project.write(f"in.{form}", raw if form == "parquet" else "\n".join(map(json.dumps, raw.to_pylist())))
    if form == "csv":
        csv.write_csv(raw, path)
    output = predict(project, path)
    np.testing.assert_allclose(output["score"], expected, rtol=0, atol=1e-5)
    assert output.drop_columns("score").cast(raw.schema).equals(raw)


def test_the_command_needs_no_java_and_loads_no_spark_or_torchrec(trained):
    project, raw, expected = trained
    arguments = (
        "predict",
        project.path,
        "--input",
        project.write("in.parquet", raw),
        "--output",
        "new/s.parquet",
        "--json",
    )
    done = recmill_command(
        *arguments, cwd=project.folder, env=os.environ | {"PATH": "", "JAVA_HOME": "", "PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert json.loads(done.stdout)["rows"] == len(raw)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"spark_jobs", "torchrec", "petastorm", "trainer.loop"}
    np.testing.assert_allclose(pq.read_table(project.folder / "new/s.parquet")["score"], expected, rtol=0, atol=1e-5)


def test_mlflow_alone_loads_the_version_with_the_code_it_carries(trained):
    project, raw, expected = trained
    project.write("in.parquet", raw)
    script = f"""
import os, sys, mlflow, pandas
sys.path[:] = [folder for folder in sys.path if not os.path.isdir(os.path.join(folder, "trainer"))]
sys.modules.update(dict.fromkeys(["recmill", "torchrec", "fbgemm_gpu", "petastorm", "rich", "typer"]))
mlflow.set_tracking_uri("{project.load().tracking_uri}")
model = mlflow.pyfunc.load_model("models:/test@champion")
assert "/code/trainer/" in sys.modules["trainer"].__file__
print(model.predict(pandas.read_parquet("in.parquet", dtype_backend="pyarrow"))["score"].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=project.folder)
    np.testing.assert_allclose(json.loads(printed), expected, rtol=0, atol=1e-5)
    assert not list(project.folder.glob("mlartifacts/**/*.pkl"))


def test_every_kind_of_uri_opens_the_model(trained, model):
    project, raw, _ = trained
    (folder,), uri = project.folder.glob("mlartifacts/test/models/m-*"), project.load().tracking_uri
    run_id, files = Registry(project.load()).newest().run_id, folder / "artifacts"
    for own in ("models:/test/latest", f"models:/{folder.name}", f"runs:/{run_id}/model", files, files.as_uri()):
        assert recmill.load_model(own, uri).predict(raw[:9]) == model.predict(raw[:9])


def test_a_score_does_not_depend_on_the_other_rows(trained, model):
    _, raw, expected = trained
    alone = [model.predict([row])["score"][0].as_py() for row in raw[:60].to_pylist()]
    np.testing.assert_allclose(alone, expected[:60], rtol=0, atol=1e-5)
    assert len(model.predict(raw[:0])) == len(model.predict([])) == 0
    with pytest.raises(RecmillError, match='no column "item".*Did you mean "itme"'):
        model.predict([{"user": 1, "itme": 2, "price": 3}])


def test_rows_may_bring_a_side_tables_column(model):
    row = {"user": 2**53 + 20, "item": "02", "price": 0.5}
    joined, same, other = (model.predict([row | extra])["score"][0] for extra in ({}, {"tags": "a|b"}, {"tags": "c"}))
    assert joined == same != other
    together = model.predict([row, row | {"tags": "c"}, row | {"tags": ["a", "b"]}])["score"].to_pylist()
    assert together == pytest.approx([joined.as_py(), other.as_py(), joined.as_py()], abs=1e-7)


def test_a_json_file_may_give_a_column_as_lists_and_as_text(trained, model):
    rows = [{"user": 1, "item": "02", "price": 0.5, "tags": tags} for tags in (["a", "c"], "a|c")]
    scores = predict(trained[0], trained[0].write("in.json", json.dumps(rows, indent=1)))["score"].to_pylist()
    assert scores == pytest.approx(model.predict(rows[:1] * 2)["score"].to_pylist(), abs=1e-7)


def test_a_column_named_score_and_a_side_tables_own_nulls(project):
    project.day(DAY4, item=[1, 2], score=[-1, 3])
    project.write("items.csv", "item,size\n1,-1\n2,5\n")
    source = {"path": "events/{dt}", "joins": [{"path": "items.csv", "key": "item", "null_values": [-1]}]}
    features = {"item": {"type": "id", "num_buckets": 3}, "score": {"type": "raw"}, "size": {"type": "raw"}}
    project.configure(source=source, features=features, train={"holdout": "0d"}).fg()
    project.train()
    assert "train.holdout" in commands.promote(project.load())["reason"]
    rows = {"item": [1, 1, 1], "score": [-1, -1, 0], "size": [-1, None, None]}
    output = predict(project, project.write("in.parquet", rows), model="models:/test/1").to_pydict()
    assert output["input_score"] == rows["score"]
    assert output["score"][0] == pytest.approx(output["score"][1], abs=1e-7) != output["score"][2]


def test_mistakes_leave_the_output_as_it_was(trained):
    project = trained[0]
    project.write("out.parquet", "an earlier result")
    for content, message in [
        ("user,price\n1,2\n", 'bad: there is no column "item"'),
        ("user,item,price\n1,02,1\n1,02,dear\n", 'column price: .*"dear", line 3'),
        ("user,item,price\n", "has no rows"),
        (pa.table({"user": [1.7], "item": ["02"], "price": [1]}), "column user: .*1.7"),
    ]:
        with pytest.raises(RecmillError, match=message):
            predict(project, project.write("bad", content))
    for source, target, uri, message in [
        ("absent.csv", "out.parquet", None, "absent.csv does not exist"),
        ("out.parquet", "out.parquet", None, "one of the input's files"),
        ("bad", "mlartifacts", None, "is a folder"),
        ("bad", "out.parquet", "models:/test/9", "MLflow at .*not found"),
        ("bad", "out.parquet", "champion", "is not a model"),
    ]:
        with pytest.raises(RecmillError, match=message):
            predict(project, project.folder / source, target, uri)
    assert [path.read_text() for path in project.folder.glob("*out.parquet*")] == ["an earlier result"]
