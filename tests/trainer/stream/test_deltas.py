"""A version and its deltas, in a server."""

import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import recmill
from recmill.api import commands
from tests.support.project import DAY3, DAY4
from tests.support.servers import http_request, server_thread
from tests.support.simulated.shop import shuffled_labels
from trainer.config.sections.serving import ServeSpec
from trainer.server.app import ScoringService, make_app
from trainer.serving.stored.deltas import DeltaFile, plan_catch_up
from trainer.serving.stored.export import LocationFolder
from trainer.sharded_serving.devices import ShardDevices
from trainer.stream.loop import StreamLoop
from trainer.stream.publishing.delta_publisher import DeltaPublisher
from trainer.tracking.loading import load_scorer

ROWS = [{"user": 2**53 + user, "item": f"{item:02d}", "price": 0.5} for user in range(0, 70, 2) for item in range(22)]


def scores(model):
    return model.predict(ROWS)["score"].to_numpy()


def in_full(live, precision="fp32", name="full"):
    commands.export(live.load(f"export.precision={precision}"), output=str(live.folder / name), streamed=True)
    return str(live.folder / name)


@pytest.fixture
def after_each_delta(monkeypatch):
    """Gives a list of what to call then. The stream publishes after every chunk."""
    calls = []

    def send(courier, delta, whole, real=DeltaPublisher.send):
        real(courier, delta, whole)
        courier.wait()
        for each in calls if delta else ():
            each()

    monkeypatch.setattr(DeltaPublisher, "send", send)
    monkeypatch.setattr("trainer.stream.loop.CHUNK_ROWS", 512)
    monkeypatch.setattr(
        StreamLoop, "_orders", lambda *given, real=StreamLoop._orders: replace(real(*given), report=True)
    )
    return calls


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4", "int2"])
def test_a_version_and_its_deltas_score_exactly_as_a_full_export(live, after_each_delta, precision):
    if precision != "fp32":
        commands.export(live.load(f"export.precision={precision}"))
        commands.promote(live.load(), force=True)
    plans = [None, ShardDevices.parse("3KB,2KB,400KB", "cpu,cpu,cpu"), ShardDevices.parse("400KB,400KB", "cpu,cpu")]
    followers = [live.follower(plan) for plan in plans]
    tables, before = [own.current.scorer.tables for own in followers], scores(followers[0].current.scorer)
    after_each_delta += [own.poll for own in followers]
    live.send(live.events(DAY3, DAY4))
    result = live.stream("stream.whole_every=4", "promote.max_auc_drop=1")
    assert result["delta"] == len(result["delta_bytes"]) == 6 and ["whole" in own.name for own in live.deltas()] == [
        1,
        0,
        0,
        0,
        1,
        0,
    ]
    assert [own.current.scorer.tables for own in followers] == tables
    assert any(sum(map(bool, own.buckets)) > 1 for own in followers[2].current.scorer.tables.placement.tables.values())

    folder = in_full(live, precision)
    for follower, plan in zip([*followers, live.follower()], [*plans, None], strict=True):
        expected = scores(load_scorer(folder, None, plan))
        np.testing.assert_array_equal(scores(follower.current.scorer), expected)
        assert follower.problem is None and np.abs(expected - before).max() > 0.1


def test_a_new_id_gets_its_own_row_and_no_request_sees_half_a_delta(live, after_each_delta):
    live.configure(features=live.sections["features"] | {"tags": {"type": "id", "separator": "|", "zch": {"size": 8}}})
    live.fg(rebuild=True), live.train(end=DAY3, restart=True), commands.promote(live.load(), force=True)
    follower, answers, done = live.follower(), [], threading.Event()
    body, expected = {"rows": ROWS}, {None: scores(follower.current.scorer)}
    new = [{"user": 2**53 + 20, "item": item, "price": 0.5} for item in ("new", "never")]

    def follow():
        follower.poll()
        expected[follower.current.scorer.delta[0].number] = scores(follower.current.scorer)

    def ask():
        while not done.is_set():
            answers.append(http_request(port, "/predict", body)[1])

    after_each_delta.append(follow)
    events = live.events(DAY3)
    live.send([row | {"item": "new", "clicked": True} if n % 30 == 0 else row for n, row in enumerate(events)])
    with server_thread(make_app(ScoringService(follower, ServeSpec(), None))) as port:
        assert np.ptp(http_request(port, "/predict", {"rows": new})[1]["scores"]) < 1e-6
        (asking := threading.Thread(target=ask)).start()
        try:
            result = live.stream()
        finally:
            done.set(), asking.join()
        answers.append(http_request(port, "/predict", body)[1])
        own, unknown = http_request(port, "/predict", {"rows": new})[1]["scores"]
        health = http_request(port, "/health")[1]
    assert own > unknown + 1e-3 and (health["delta"], health["learnt_until"][:10]) == (result["delta"], DAY3)
    for answer in answers:
        np.testing.assert_allclose(answer["scores"], expected[answer.get("delta")], atol=1e-6)
    assert {None, 3} <= {answer.get("delta") for answer in answers}


def test_a_server_that_misses_a_delta_loads_in_full_and_the_stream_makes_up_for_it(live, after_each_delta):
    follower, seen = live.follower(), []

    def follow():
        number = DeltaFile.among([live.deltas()[-1].name])[0].number
        if number == 2:
            live.deltas()[-1].unlink()
        follower.poll()
        seen.append((follower.current.scorer.delta[0].number, follower.current.scorer.tables, follower.problem))

    after_each_delta.append(follow)
    live.send(live.events(DAY3, DAY4))
    live.stream()
    assert [number for number, *_ in seen] == [1, 1, 1, 4, 5, 6]
    assert "delta 2 of models:/test/1 is missing" in seen[2][2] and seen[3][2] is None
    assert seen[0][1] is seen[2][1] is not seen[3][1] is seen[5][1]
    np.testing.assert_array_equal(scores(follower.current.scorer), scores(recmill.load_model(in_full(live))))


def test_a_damaged_delta_changes_nothing_and_one_that_cannot_be_written_is_made_up_for(
    live, after_each_delta, monkeypatch
):
    follower, before = live.follower(), scores(live.follower().current.scorer)

    def write(folder, name, content, real=LocationFolder.write):
        if name.startswith("delta-00000002"):
            raise OSError("the disk is full")
        real(folder, name, content)

    monkeypatch.setattr(LocationFolder, "write", write)
    live.send(live.events(DAY3))
    live.stream()
    (last,) = live.deltas()
    last.write_bytes((sound := last.read_bytes())[:-9] + b"123456789")
    assert not follower.poll() and "checksum is wrong" in follower.problem
    for own in (follower, live.follower()):
        np.testing.assert_array_equal(scores(own.current.scorer), before)
    last.write_bytes(sound)
    np.testing.assert_array_equal(scores(live.follower().current.scorer), scores(recmill.load_model(in_full(live))))


@pytest.mark.parametrize(
    ("present", "applied", "way"),
    [
        ("", "", (False, "", None)),
        ("", "2", (True, "", None)),
        ("1w 2 3", "", (False, "1w 2 3", None)),
        ("1w 2 3", "1w", (False, "2 3", None)),
        ("1w 2 3", "3", (False, "", None)),
        ("1w 2 3w 4", "1w", (False, "3w 4", None)),
        ("1w 2 4", "1w", (False, "2", 3)),
        ("1w 3w 4", "1w", (True, "3w 4", None)),
        ("2 3", "", (False, "", 1)),
        ("1w 2 3wb 4b", "2", (True, "3wb 4b", None)),
        ("1wb", "1w", (True, "1wb", None)),
    ],
)
def test_the_way_to_the_newest_model(present, applied, way):
    def files(text):
        """w is whole, and b of another run."""
        return [DeltaFile(int(own[0]), "b" if "b" in own else "a", "w" in own, 0) for own in text.split()]

    found = plan_catch_up(files(present), next(iter(files(applied)), None))
    assert (found.reload, found.files, found.missing) == (way[0], files(way[1]), way[2])


def test_deltas_of_broken_events_are_held_back_also_after_a_restart_until_the_model_is_sound_again(live):
    sound, later, window = live.events(DAY3), pa.Table.from_pylist(live.events(DAY4)), "stream.gate_rows=600"
    live.send(sound)
    assert live.stream(window)["held"] is None
    published, follower = live.deltas(), live.follower()
    live.send(shuffled_labels(later)[:700].to_pylist())
    assert "labels or features are wrong" in live.stream(window)["held"]
    assert live.stream(window)["held"] and live.deltas() == published and not follower.poll()

    live.send(later.to_pylist())
    assert "promote.min_auc (0.99)" in live.stream(window, "promote.min_auc=0.99")["held"]
    assert "promote.rules.0" in live.stream(window, "promote.rules=[{metric: logloss, min_gain: 1}]")["held"]
    assert live.stream(window, "promote.max_auc_drop=0.05")["held"] is None and follower.poll()
    np.testing.assert_array_equal(scores(follower.current.scorer), scores(recmill.load_model(in_full(live))))
