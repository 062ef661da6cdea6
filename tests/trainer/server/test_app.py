"""The routes, their token, their metrics and their behaviour under overload."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.support.project import DAY3
from tests.support.servers import eventually, http_request
from tests.trainer.server.harness import serve_champion


def test_the_routes_answer_with_the_token_and_their_requests_are_counted(market, market_champion, fourth_day_rows):
    body = {"rows": fourth_day_rows[:5]}
    auth_header = {"Authorization": "Bearer sesame"}
    with serve_champion(market, "sesame") as (port, _):
        status, answer = http_request(port, "/predict", body, **auth_header)
        assert (status, answer["version"]) == (200, 1)
        np.testing.assert_allclose(
            answer["scores"], market_champion.predict(fourth_day_rows[:5])["score"], rtol=0, atol=1e-6
        )
        for wrong_header in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
            assert (
                http_request(port, "/predict", body, **wrong_header)[0]
                == http_request(port, "/metrics", **wrong_header)[0]
                == 401
            )
        assert http_request(port, "/predict", {"rows": [{}]}, **auth_header)[0] == 422

        health = http_request(port, "/health")[1]
        assert (health["status"], health["version"], health["state"]) == ("ok", 1, DAY3)
        assert "item" in health["needs"] and {"tags", "seen"} <= set(health["accepts"]) - set(health["needs"])
        families = text_string_to_metric_families(http_request(port, "/metrics", **auth_header)[1])
        metrics = {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }
        assert [metrics["recmill_requests_total", status] for status in ("200", "401", "422")] == [1, 3, 1]
        assert (metrics["recmill_rows_total",], metrics["recmill_request_seconds_count",]) == (5, 1)
        items = [row["item"] for row in fourth_day_rows[:5] if row["item"] is not None]
        assert (metrics["recmill_ids_total", "item"], metrics["recmill_unknown_ids_total", "item"]) == (len(items), 1)
        assert metrics["recmill_model_info", DAY3, "1"] == 1
        predict_schema = http_request(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
        assert predict_schema["responses"].keys() >= {"200", "413", "422", "429"} and predict_schema["security"]
        example = predict_schema["requestBody"]["content"]["application/json"]["example"]
        assert http_request(port, "/predict", example, **auth_header)[0] == 200


def test_requests_over_the_limit_get_429_and_the_server_recovers(market, fourth_day_rows):
    body = {"rows": fourth_day_rows[:1]}
    release = threading.Event()
    with serve_champion(market, max_requests=3, timeout_seconds=0.5) as (port, service), ThreadPoolExecutor(3) as pool:
        service.scoring_thread.submit(release.wait)
        waiting = [pool.submit(http_request, port, "/predict", body) for _ in range(3)]
        eventually(lambda: service.under_way == 3)
        refused = http_request(port, "/predict", body)[0]
        health = http_request(port, "/health")[0]
        threading.Timer(1, release.set).start()
        assert (refused, health, [request.result()[0] for request in waiting]) == (429, 200, [503] * 3)
        assert http_request(port, "/predict", body)[0] == 200
