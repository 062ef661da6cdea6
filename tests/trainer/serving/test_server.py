import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

import recmill
from features.columns.days import Days
from recmill import RecmillError
from recmill.api import commands
from tests.support.commands import recmill_command
from tests.support.project import DAY3, DAY4
from tests.support.servers import eventually, http_request, server_process, server_thread
from trainer.config.sections.serving import ServeSpec
from trainer.server.app import ScoringService, make_app
from trainer.server.model_reloader import ModelReloader
from trainer.tracking.registry import connected


@contextmanager
def serving(project, token=None, **limits):
    follower = ModelReloader("models:/test@champion", project.load().tracking_uri, None, 0.05)
    with server_thread(make_app(service := ScoringService(follower, ServeSpec(**limits), token))) as port:
        yield port, service


def crown(project, version):
    with connected(project.load().tracking_uri) as client:
        client.set_registered_model_alias("test", "champion", version)


def timeless(rows):
    return [row | {"ts": None} for row in rows]


def test_routes_and_the_token(market, champion, new_rows):
    body, key = {"rows": new_rows[:5]}, {"Authorization": "Bearer sesame"}
    with serving(market, "sesame") as (port, _):
        status, answer = http_request(port, "/predict", body, **key)
        assert (status, answer["version"]) == (200, 1)
        np.testing.assert_allclose(answer["scores"], champion.predict(new_rows[:5])["score"], rtol=0, atol=1e-6)
        for wrong in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
            assert http_request(port, "/predict", body, **wrong)[0] == http_request(port, "/metrics", **wrong)[0] == 401
        assert http_request(port, "/predict", {"rows": [{}]}, **key)[0] == 422

        health = http_request(port, "/health")[1]
        assert (health["status"], health["version"], health["state"]) == ("ok", 1, DAY3)
        assert "item" in health["needs"] and {"tags", "seen"} <= set(health["accepts"]) - set(health["needs"])
        families = text_string_to_metric_families(http_request(port, "/metrics", **key)[1])
        found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
        assert [found["recmill_requests_total", status] for status in ("200", "401", "422")] == [1, 3, 1]
        assert (found["recmill_rows_total",], found["recmill_request_seconds_count",]) == (5, 1)
        items = [row["item"] for row in new_rows[:5] if row["item"] is not None]
        assert (found["recmill_ids_total", "item"], found["recmill_unknown_ids_total", "item"]) == (len(items), 1)
        assert found["recmill_model_info", DAY3, "1"] == 1
        described = http_request(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
        assert described["responses"].keys() >= {"200", "413", "422", "429"} and described["security"]
        example = described["requestBody"]["content"]["application/json"]["example"]
        assert http_request(port, "/predict", example, **key)[0] == 200


def test_a_body_that_is_too_large_or_never_ends(market):
    with serving(market, max_body=1000, timeout_seconds=0.2) as (port, service):
        assert http_request(port, "/predict", {"rows": [{"user": "x" * 1000}]})[0] == 413
        assert http_request(port, "/predict", iter([b" " * 600, b" " * 600]))[0] == 413
        with socket.create_connection(("127.0.0.1", port)) as stalled:
            stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
            assert stalled.recv(99).startswith(b"HTTP/1.1 408")
        assert service.under_way == 0


def test_overload_is_turned_away_and_then_it_recovers(market, new_rows):
    body, release = {"rows": new_rows[:1]}, threading.Event()
    with serving(market, max_requests=3, timeout_seconds=0.5) as (port, service), ThreadPoolExecutor(3) as pool:
        service.thread.submit(release.wait)
        waiting = [pool.submit(http_request, port, "/predict", body) for _ in range(3)]
        eventually(lambda: service.under_way == 3)
        refused, health = http_request(port, "/predict", body)[0], http_request(port, "/health")[0]
        threading.Timer(1, release.set).start()
        assert (refused, health, [each.result()[0] for each in waiting]) == (429, 200, [503] * 3)
        assert http_request(port, "/predict", body)[0] == 200


def test_versions_are_swapped_under_load_and_a_broken_one_is_passed_over(own_market, new_rows):
    body, expected, answers, done = {"rows": timeless(new_rows[:4])}, {}, [], threading.Event()
    for version, precision in enumerate(("fp32", "int2", "int4"), 1):
        commands.export(own_market.load(f"export.precision={precision}"))
        model = recmill.load_model(f"models:/test/{version}", own_market.load().tracking_uri)
        expected[version] = model.predict(body["rows"])["score"]
    model.export.files.remove("table-item.0.safetensors")
    crown(own_market, 1)

    def load():
        while not done.is_set():
            answers.append(http_request(port, "/predict", body))

    with serving(own_market) as (port, service), ThreadPoolExecutor(2) as pool:
        service.follower.start()
        clients = [pool.submit(load) for _ in range(2)]
        try:
            eventually(lambda: answers)
            crown(own_market, 3)
            problem = eventually(lambda: http_request(port, "/health")[1]["problem"])
            assert "models:/test/3" in problem and "table-item" in problem
            assert http_request(port, "/predict", body)[1]["version"] == 1
            crown(own_market, 2)
            eventually(lambda: answers[-1][1].get("version") == 2)
            eventually(lambda: http_request(port, "/health")[1]["status"] == "ok")
        finally:
            done.set(), service.follower.stop()
        assert [client.result() for client in clients] == [None, None]
    assert {(status, answer.get("version")) for status, answer in answers} == {(200, 1), (200, 2)}
    for _, answer in answers:
        np.testing.assert_allclose(answer["scores"], expected[answer["version"]], rtol=0, atol=1e-6)


def test_state_is_refreshed_without_a_new_model(own_market, champion, new_rows):
    pipeline, body = own_market.load(), {"rows": new_rows}
    commands.export(pipeline), crown(own_market, 1)
    assert commands.refresh(pipeline, Days()) == {"refreshed": False, "day": DAY4, "model": "models:/test/1"}
    with serving(own_market) as (port, service):
        tables, latest = (
            service.follower.current.scorer.tables,
            http_request(port, "/predict", {"rows": timeless(new_rows)}),
        )
        assert http_request(port, "/predict", {"rows": [new_rows[1] | {"ts": new_rows[1]["ts"] - 86_400}]})[0] == 422

        assert commands.refresh(pipeline, Days.parse(DAY3))["refreshed"] and service.follower.poll()
        answer = http_request(port, "/predict", body)[1]
        np.testing.assert_allclose(answer["scores"], champion.predict(new_rows)["score"], rtol=0, atol=1e-6)
        assert (answer["version"], http_request(port, "/health")[1]["state"]) == (1, DAY3)
        assert service.follower.current.scorer.tables is tables and not service.follower.poll()

        assert commands.refresh(pipeline, Days())["refreshed"] and service.follower.poll()
        assert http_request(port, "/predict", {"rows": timeless(new_rows)}) == latest

        row, items = timeless(new_rows[1:2])[0] | {"item": 3}, own_market.folder / "items.csv"
        moved = http_request(port, "/predict", {"rows": [row, row | {"shelf": "s1"}]})[1]["scores"]
        items.write_text(items.read_text().replace("\n3,s3", "\n3,s1"))
        own_market.fg(day=DAY4, rebuild=True)
        assert commands.refresh(pipeline, Days())["refreshed"] and service.follower.poll()
        assert (
            http_request(port, "/predict", {"rows": [row]})[1]["scores"][0]
            == pytest.approx(moved[1], abs=1e-6)
            != moved[0]
        )
    loaded = recmill.load_model("models:/test@champion", pipeline.tracking_uri)
    assert loaded.predict([row])["score"][0].as_py() == pytest.approx(moved[1], abs=1e-6)
    assert loaded.export.states() == ["state-000002.json", "state-000003.json"]

    own_market.fg("features.seen.length=2", rebuild=True)
    with pytest.raises(RecmillError, match="not built with the model's features.seen"):
        commands.refresh(pipeline, Days())


@pytest.mark.slow
def test_the_command_serves_shards_with_no_java_and_no_store(shop):
    result, raw = shop.train(), pq.read_table(shop.folder / f"events/{DAY4}")
    assert "has no champion yet" in recmill_command("serve", shop.path).stderr
    commands.promote(shop.load())
    shutil.rmtree(shop.folder / "store")
    bare = {"PATH": "", "JAVA_HOME": "", "RECMILL_TOKEN": "sesame"}
    with server_process(
        "recmill", "serve", shop.path, "--memory", "80,40,0,40", "--devices", "cpu,cpu,cpu,cpu", **bare
    ) as port:
        assert http_request(port, "/predict", {"rows": []})[0] == 401
        scores = http_request(port, "/predict", {"rows": raw.to_pylist()}, Authorization="Bearer sesame")[1]["scores"]
        taken = recmill_command("serve", shop.path, "--port", port)
    np.testing.assert_allclose(scores, shop.holdout_scores(result).sort_by("__row_id")["score"], rtol=0, atol=1e-5)
    assert taken.returncode == 2 and "Cannot listen" in taken.stderr


@pytest.mark.slow
def test_mlflow_serves_an_exported_folder(own_market, new_rows, tmp_path):
    done = recmill_command("export", own_market.path, "--precision", "int4", "--output", tmp_path / "model", "--json")
    rows, folder = (
        [*timeless(new_rows[:30]), timeless(new_rows)[1] | {"shelf": "s0", "eager": 1}],
        json.loads(done.stdout)["output"],
    )
    shutil.rmtree(own_market.folder / "store")
    with server_process("mlflow", "models", "serve", "-m", folder, "--env-manager", "local", cwd=tmp_path) as port:
        answer = http_request(port, "/invocations", {"dataframe_records": rows})[1]["predictions"]
        status, refusal = http_request(port, "/invocations", {"dataframe_records": [rows[1] | {"user": 1.7}]})
    expected = recmill.load_model(folder).predict(rows)["score"]
    np.testing.assert_allclose([each["score"] for each in answer], expected, rtol=0, atol=1e-6)
    assert status == 400 and "column user" in refusal["message"]
