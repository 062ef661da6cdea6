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
    key = {"Authorization": "Bearer sesame"}
    with serve_champion(market, "sesame") as (port, _):
        status, answer = http_request(port, "/predict", body, **key)
        assert (status, answer["version"]) == (200, 1)
        np.testing.assert_allclose(
            answer["scores"], market_champion.predict(fourth_day_rows[:5])["score"], rtol=0, atol=1e-6
        )
        for wrong in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "Basic sesame"}):
            assert http_request(port, "/predict", body, **wrong)[0] == http_request(port, "/metrics", **wrong)[0] == 401
        assert http_request(port, "/predict", {"rows": [{}]}, **key)[0] == 422

        health = http_request(port, "/health")[1]
        assert (health["status"], health["version"], health["state"]) == ("ok", 1, DAY3)
        assert "item" in health["needs"] and {"tags", "seen"} <= set(health["accepts"]) - set(health["needs"])
        families = text_string_to_metric_families(http_request(port, "/metrics", **key)[1])
        metrics = {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }
        assert [metrics["recmill_requests_total", status] for status in ("200", "401", "422")] == [1, 3, 1]
        assert (metrics["recmill_rows_total",], metrics["recmill_request_seconds_count",]) == (5, 1)
        items = [row["item"] for row in fourth_day_rows[:5] if row["item"] is not None]
        assert (metrics["recmill_ids_total", "item"], metrics["recmill_unknown_ids_total", "item"]) == (len(items), 1)
        assert metrics["recmill_model_info", DAY3, "1"] == 1
        described = http_request(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
        assert described["responses"].keys() >= {"200", "413", "422", "429"} and described["security"]
        example = described["requestBody"]["content"]["application/json"]["example"]
        assert http_request(port, "/predict", example, **key)[0] == 200


def test_overload_is_turned_away_and_then_it_recovers(market, fourth_day_rows):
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
