"""A running server follows its alias and its model's refreshed state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recmill
from features.columns.days import Days
from recmill import RecmillError
from recmill.api import commands
from tests.support.project import DAY3, DAY4
from tests.support.servers import eventually, http_request
from tests.trainer.server.harness import serve_champion, set_champion, without_times


@pytest.mark.slow
def test_versions_are_swapped_under_load_and_a_broken_one_is_passed_over(market_copy, fourth_day_rows):
    body = {"rows": without_times(fourth_day_rows[:4])}
    expected = {}
    answers = []
    done = threading.Event()
    for version, precision in enumerate(("fp32", "int2", "int4"), 1):
        commands.export(market_copy.load(f"export.precision={precision}"))
        model = recmill.load_model(f"models:/test/{version}", market_copy.load().tracking_uri)
        expected[version] = model.predict(body["rows"])["score"]
    model.export.files.remove("table-item.0.safetensors")
    set_champion(market_copy, 1)

    def send_requests():
        while not done.is_set():
            answers.append(http_request(port, "/predict", body))

    with serve_champion(market_copy) as (port, service), ThreadPoolExecutor(2) as pool:
        service.reloader.start()
        clients = [pool.submit(send_requests) for _ in range(2)]
        try:
            eventually(lambda: answers)
            set_champion(market_copy, 3)
            problem = eventually(lambda: http_request(port, "/health")[1]["problem"])
            assert "models:/test/3" in problem and "table-item" in problem
            assert http_request(port, "/predict", body)[1]["version"] == 1
            set_champion(market_copy, 2)
            eventually(lambda: answers[-1][1].get("version") == 2)
            eventually(lambda: http_request(port, "/health")[1]["status"] == "ok")
        finally:
            done.set()
            service.reloader.stop()
        assert [client.result() for client in clients] == [None, None]
    assert {(status, answer.get("version")) for status, answer in answers} == {(200, 1), (200, 2)}
    for _, answer in answers:
        np.testing.assert_allclose(answer["scores"], expected[answer["version"]], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_state_is_refreshed_without_a_new_model(market_copy, market_champion, fourth_day_rows):
    pipeline = market_copy.load()
    body = {"rows": fourth_day_rows}
    commands.export(pipeline)
    set_champion(market_copy, 1)
    assert commands.refresh(pipeline, Days()) == {"refreshed": False, "day": DAY4, "model": "models:/test/1"}
    with serve_champion(market_copy) as (port, service):
        tables = service.reloader.current.scorer.tables
        latest = http_request(port, "/predict", {"rows": without_times(fourth_day_rows)})
        day_earlier_row = fourth_day_rows[1] | {"ts": fourth_day_rows[1]["ts"] - 86_400}
        assert http_request(port, "/predict", {"rows": [day_earlier_row]})[0] == 422

        assert commands.refresh(pipeline, Days.parse(DAY3))["refreshed"] and service.reloader.poll()
        answer = http_request(port, "/predict", body)[1]
        np.testing.assert_allclose(
            answer["scores"], market_champion.predict(fourth_day_rows)["score"], rtol=0, atol=1e-6
        )
        assert (answer["version"], http_request(port, "/health")[1]["state"]) == (1, DAY3)
        assert service.reloader.current.scorer.tables is tables and not service.reloader.poll()

        assert commands.refresh(pipeline, Days())["refreshed"] and service.reloader.poll()
        assert http_request(port, "/predict", {"rows": without_times(fourth_day_rows)}) == latest

        row = without_times(fourth_day_rows[1:2])[0] | {"item": 3}
        items = market_copy.folder / "items.csv"
        scores_by_shelf = http_request(port, "/predict", {"rows": [row, row | {"shelf": "s1"}]})[1]["scores"]
        items.write_text(items.read_text().replace("\n3,s3", "\n3,s1"))
        market_copy.fg(day=DAY4, rebuild=True)
        assert commands.refresh(pipeline, Days())["refreshed"] and service.reloader.poll()
        assert (
            http_request(port, "/predict", {"rows": [row]})[1]["scores"][0]
            == pytest.approx(scores_by_shelf[1], abs=1e-6)
            != scores_by_shelf[0]
        )
    loaded = recmill.load_model("models:/test@champion", pipeline.tracking_uri)
    assert loaded.predict([row])["score"][0].as_py() == pytest.approx(scores_by_shelf[1], abs=1e-6)
    assert loaded.export.states() == ["state-000002.json", "state-000003.json"]

    market_copy.fg("features.seen.length=2", rebuild=True)
    with pytest.raises(RecmillError, match="not built with the model's features.seen"):
        commands.refresh(pipeline, Days())
