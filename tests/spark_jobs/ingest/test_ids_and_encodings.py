"""Ids and text encodings, through the feature job and on to scoring."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import recmill
from features.config.source import FileLayout
from features.runtime.errors import RecmillError
from recmill.api import commands
from spark_jobs.stages import fit, point_in_time
from tests.support.project import DAY1, DAY1_START, DAY2, hash_key
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import RequestError
from trainer.server.predict_request import score_request
from trainer.serving.file_scoring import score_files
from trainer.serving.inputs.fast_path import FastPath

ZCH = {"type": "id", "zch": {"size": 64}}


@pytest.mark.slow
def test_ids_that_become_floats_keep_their_rows_and_are_scored_alike(project):
    project.write(f"events/{DAY1}/log.csv", "user,clicked\n" + "101,1\n102,0\n" * 20)
    project.write("users.csv", "user,age\n101,3\n102,1\n")
    source = {"path": "events/{dt}", "joins": [{"path": "users.csv", "key": "user"}]}
    features = {"user": ZCH, "age": {"type": "raw"}}
    project.configure(source=source, features=features, train={"holdout": "0d", "batch_size": 16}).fg()

    def train_champion():
        project.train()
        commands.promote(project.load(), force=True)
        return recmill.load_model("models:/test@champion", project.load().tracking_uri)

    float_ids_file = project.write(f"events/{DAY2}/log.csv", "user,clicked\n101.0,1\n102.0,0\n,0\n")
    with pytest.raises(RecmillError, match='line 2: column user has .*"101.0".*source.normalize_ids'):
        project.fg()
    with pytest.raises(RecmillError, match='column user: 2 of 3 values are spelt differently .*"101.0", line 2'):
        score_files(train_champion(), str(float_ids_file), str(project.folder / "scores.parquet"), FileLayout())

    project.configure(source=source | {"normalize_ids": ["user"]}).fg()
    first = project.stored_columns(DAY1)
    second = project.stored_columns(DAY2)
    assert (second["user__key"], second["age"]) == ([hash_key(101), hash_key(102), None], [3, 1, 0])
    assert second["user"][:2] == first["user"][:2]

    model = train_champion()
    expected = model.predict({"user": [101, 102]})["score"].to_numpy()
    assert expected[0] != expected[1]
    score_files(model, str(float_ids_file), str(project.folder / "scores.parquet"), FileLayout())
    np.testing.assert_allclose(pq.read_table(project.folder / "scores.parquet")["score"][:2], expected, atol=1e-6)
    for fast_path in (None, FastPath(model.inputs, model.maps)):

        def request_scores(*users, fast_path=fast_path):
            body = json.dumps({"rows": [{"user": user} for user in users]}).encode()
            return score_request(model, fast_path, body, ServeSpec())["click"]

        np.testing.assert_allclose(request_scores("101.0", " 102"), expected, atol=1e-6)
        with pytest.raises(RequestError, match="rounded"):
            request_scores("101", "1.23456E+17")


def test_the_job_refuses_rounded_ids_and_blames_a_side_table(project):
    project.write(f"events/{DAY1}/log.csv", "user,item,clicked\n1,a,1\n1.23456E+17,a,0\n2,b,0\n")
    project.write("items.csv", "item,price\na,4.5\nb,ask us\nc,1\n")
    source = {"path": "events/{dt}", "joins": [{"path": "items.csv", "key": "item"}]}
    project.configure(source=source, features={"user": ZCH, "price": {"type": "raw"}})
    with pytest.raises(RecmillError, match="log.csv, column user: 1 of 3 values are ids that were rounded.*line 3"):
        project.fg()
    with pytest.raises(RecmillError, match='^[^ ]*items.csv, column price: 1 of 3 .*"ask us", line 3'):
        project.fg("source.exact_ids=user")


@pytest.mark.slow
def test_stating_the_encoding_or_seconds_forces_no_rebuild(project, monkeypatch, capsys):
    def write_day(number, day):
        project.write(f"events/{day}/log.csv", f"user,ts,clicked\na,{DAY1_START + number * 86_400},1\n")
        project.write(f"sales/{day}/log.csv", f"user,ts\na,{DAY1_START + number * 86_400 + 60}\n")

    features = {"city": ZCH, "hour": {"type": "calendar", "part": "hour", "vocab": {"size": 4}}}
    features["before"] = {"type": "count", "by": "hour", "parts": 1}
    source = {"path": "events/{dt}", "time": "ts", "joins": [{"path": "users.csv", "key": "user"}]}
    sold = {"path": "sales/{dt}", "key": "user", "time": "ts", "window": "1d", "parts": 1}
    project.configure(source=source, outcomes={"sold": sold}, features=features)
    project.write("users.csv", "user,city\na,Gdynia\n")
    write_day(0, DAY1)
    seconds = "source.time_format=s"
    unstated = project.load().data
    stated = project.load(seconds).data
    assert point_in_time.basis(stated, "before") == point_in_time.basis(unstated, "before", with_hints=True)
    with monkeypatch.context() as patch:  # older stores have such digests
        patch.setattr(
            point_in_time, "basis", lambda *arguments, real=point_in_time.basis, **_: real(*arguments, with_hints=True)
        )
        patch.setattr(fit, "basis", point_in_time.basis)
        project.fg(seconds)
    day1_manifest = project.manifest(DAY1)
    assert day1_manifest.changed_keys(unstated.data_spec()) == []
    assert "source.time_format" in day1_manifest.changed_keys(project.load("source.time_format=ms").data.data_spec())

    write_day(1, DAY2)
    capsys.readouterr()
    project.fg(seconds, *(f"{table}.encoding=cp1250" for table in ("source", "source.joins.0", "outcomes.sold")))
    assert "Fitting" not in capsys.readouterr().err
    assert (project.manifest(DAY1).job, project.manifest(DAY2).fit) == (day1_manifest.job, day1_manifest.fit)
    assert project.stored_columns(DAY2)["before"] == [1]
    assert pq.read_table(project.folder / "store/labels/sold" / f"dt={DAY1}")["sold"].to_pylist() == [1]
    assert (
        project.manifest(DAY2).sides[0].folder != day1_manifest.sides[0].folder
    )  # so that scoring has it decoded alike
