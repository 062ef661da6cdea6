"""A model is served by a whole process: by `recmill serve`, or by MLflow's server."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import recmill
from recmill.api import commands
from tests.support.commands import recmill_in_fork
from tests.support.project import DAY4
from tests.support.servers import http_request, server_process
from tests.trainer.server.harness import without_times


@pytest.mark.slow
def test_the_command_serves_shards_with_no_java_and_no_store(shop):
    result = shop.train()
    raw_rows = pq.read_table(shop.folder / f"events/{DAY4}")
    assert "has no champion yet" in recmill_in_fork("serve", shop.path).stderr
    commands.promote(shop.load())
    shutil.rmtree(shop.folder / "store")
    variables = {"PATH": "", "JAVA_HOME": "", "RECMILL_TOKEN": "sesame"}
    with server_process(
        "recmill", "serve", shop.path, "--memory", "80,40,0,40", "--devices", "cpu,cpu,cpu,cpu", **variables
    ) as port:
        assert http_request(port, "/predict", {"rows": []})[0] == 401
        scores = http_request(port, "/predict", {"rows": raw_rows.to_pylist()}, Authorization="Bearer sesame")[1][
            "scores"
        ]
        second_server = recmill_in_fork("serve", shop.path, "--port", port)
    np.testing.assert_allclose(scores, shop.holdout_scores(result).sort_by("__row_id")["score"], rtol=0, atol=1e-5)
    assert second_server.returncode == 2 and "Cannot listen" in second_server.stderr


@pytest.mark.slow
def test_mlflow_serves_an_exported_folder(market_copy, fourth_day_rows, tmp_path):
    process = recmill_in_fork(
        "export", market_copy.path, "--precision", "int4", "--output", tmp_path / "model", "--json"
    )
    rows = [*without_times(fourth_day_rows[:30]), without_times(fourth_day_rows)[1] | {"shelf": "s0", "eager": 1}]
    folder = json.loads(process.stdout)["output"]
    shutil.rmtree(market_copy.folder / "store")
    with server_process("mlflow", "models", "serve", "-m", folder, "--env-manager", "local", cwd=tmp_path) as port:
        answer = http_request(port, "/invocations", {"dataframe_records": rows})[1]["predictions"]
        status, refusal = http_request(port, "/invocations", {"dataframe_records": [rows[1] | {"user": 1.7}]})
    expected = recmill.load_model(folder).predict(rows)["score"]
    np.testing.assert_allclose([row["score"] for row in answer], expected, rtol=0, atol=1e-6)
    assert status == 400 and "column user" in refusal["message"]
