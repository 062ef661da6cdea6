"""Where the stream begins, the order of its messages, and what it does about Kafka's faults and bad messages."""

import json
import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from features.runtime.errors import RecmillError
from tests.support.checkpoints import interrupted_before_step
from tests.support.project import DAY2, DAY3, MIDNIGHT
from tests.support.servers import eventually
from tests.support.simulated.shop import DAY_ROWS
from trainer.config.sections.stream import StreamSpec
from trainer.stream.checkpoint import StreamProgress
from trainer.stream.reading import kafka
from trainer.stream.reading.kafka import PartitionStatus, TopicConsumer
from trainer.stream.reading.merging import PartitionMerger, split_by_partition
from trainer.stream.reading.start_offsets import StartPosition, checked_offsets, first_offsets

FILLER = [(1, b" " * 10_000)] * 600
"""More than the broker keeps of a partition."""


def topic_of(broker, **settings):
    return TopicConsumer(StreamSpec.parse({"brokers": broker.address, "topic": broker.topic} | settings), "test", 20)


@given(st.lists(st.lists(st.integers(0, 30), max_size=20), min_size=1, max_size=4), st.randoms(), st.integers(1, 9))
def test_messages_are_given_once_each_and_by_time_however_they_arrive(partitions, random, rows):
    logs = [sorted(times) for times in partitions]
    merger, read, given_ = PartitionMerger(dict.fromkeys(range(len(logs)), 0)), [0] * len(logs), []
    while len(given_) < sum(map(len, logs)):
        own = random.randrange(len(logs))
        offsets = list(range(read[own], min(len(logs[own]), read[own] + random.randint(1, 5))))
        read[own] += len(offsets)
        columns = {"__partition": [own] * len(offsets), "__offset": offsets, "__time": [logs[own][n] for n in offsets]}
        parcels = split_by_partition([(own, n) for n in offsets], [pa.table(columns)] * bool(offsets), [])
        merger.add(parcels, {own: PartitionStatus(read[own], len(logs[own]), read[own] == len(logs[own]))})
        for other in range(len(logs)):  # so that every example ends
            merger.standings[other].at_end = read[other] == len(logs[other])
        while chunk := merger.take(rows, merger.at_end):
            given_ += sorted(
                (own["__time"], own["__partition"], own["__offset"]) for own in chunk.tables[0].to_pylist()
            )
            assert merger.offsets == {n: sum(own[1] == n for own in given_) for n in range(len(logs))}
        if random.random() < 0.05:
            break
    every = sorted((time, number, offset) for number, own in enumerate(logs) for offset, time in enumerate(own))
    assert given_ == every[: len(given_)]


def test_a_partition_that_gives_nothing_holds_the_others_only_until_it_counts_as_silent():
    merger, table = PartitionMerger({0: 0, 1: 0}), pa.table({"__partition": [0], "__offset": [0], "__time": [5]})
    merger.add(split_by_partition([(0, 0)], [table], []), {0: PartitionStatus(1, 1, True), 1: PartitionStatus(0, 9)})
    assert merger.take(8, True) is None
    merger.add({}, {1: PartitionStatus(0, 9, silent=True)})
    assert merger.take(8, True).messages == 1 and (merger.offsets, merger.lag) == ({0: 1, 1: 0}, 9)


def test_a_stray_clock_holds_back_neither_its_partition_nor_moves_the_time():
    merger = PartitionMerger({0: 0, 1: 0})
    for own, times in enumerate(([10**6, *range(1, 200)], list(range(200)))):
        table = pa.table({"__partition": [own] * 200, "__offset": range(200), "__time": times})
        merger.add(
            split_by_partition([(own, n) for n in range(200)], [table], []), {own: PartitionStatus(200, 200, True)}
        )
    merger.take(200, False)
    assert merger.offsets == {0: 100, 1: 100}

    progress = StreamProgress(topic="events", offsets={}, time=0)
    for time in (5, 10**6, 6, 7, 8, 9, 10):
        progress.reach([np.array([time])])
    assert 5 <= progress.time <= 10


def test_it_starts_from_a_time_from_offsets_or_from_either_end(broker):
    for second in range(6):
        broker.send([(0, b"{}"), (0, b"{}"), *[(2, b"{}")] * (second < 2)], (MIDNIGHT + second) * 1000)
    topic = topic_of(broker)
    for text, expected in {
        "2025-03-01T00:00:03": [6, 0, 2],
        "2025-03-01T05:30:01+05:30": [2, 0, 1],
        "2025-02-01": [0, 0, 0],
        "model": [8, 0, 2],
        "earliest": [0, 0, 0],
        "latest": [12, 0, 2],
        "0:5,1:0,2=1": [5, 0, 1],
    }.items():
        assert first_offsets(topic, StartPosition.parse(text, "UTC"), (MIDNIGHT + 4) * 10**6) == dict(
            enumerate(expected)
        ), text
    for text, problem in {
        "0:5": "each partition",
        "0:13,1:0,2:0": "ends at offset 12",
        "soon": "expected",
        "17": "expected",
    }.items():
        with pytest.raises(RecmillError, match=problem):
            first_offsets(topic, StartPosition.parse(text, "UTC"), 0)


def test_offsets_that_have_expired_are_an_error_whenever_that_shows(broker):
    broker.send(FILLER)
    topic = topic_of(broker)
    with pytest.raises(RecmillError, match=r"Offsets 3 to \d+ of events, partition 1, have expired"):
        checked_offsets(topic, {0: 0, 1: 3})
    with pytest.raises(RecmillError, match="no longer reaches back to 2025-03-01 00:00 UTC, where the data"):
        first_offsets(topic, StartPosition("model"), MIDNIGHT * 10**6)
    assert first_offsets(topic, StartPosition("model", lenient=True), MIDNIGHT * 10**6)[1] == topic.span(1).start > 3
    topic.assign({1: 3})
    with pytest.raises(RecmillError, match="no longer has offset 3 of events, partition 1"):
        while not topic.poll(10):
            pass


def test_a_stream_whose_offsets_have_expired_keeps_all_that_it_has(live):
    live.send(live.events(DAY3)[:90])
    live.stream()
    live.broker.send(FILLER)
    before = live.deltas(), sorted(live.checkpoints.rglob("*"))
    with pytest.raises(RecmillError, match="have expired unread.*--restart --from earliest"):
        live.stream()
    assert (live.deltas(), sorted(live.checkpoints.rglob("*"))) == before
    assert live.stream(restart=True, start="earliest")["trained_rows"] == 60


def test_from_latest_holds_even_if_nothing_came_before_a_restart(live):
    rows = live.events(DAY3)
    live.send(rows[:50])
    assert live.stream(start="latest")["messages"] == 0 and not live.deltas()
    live.send(rows[50:80])
    assert live.stream(start="latest")["trained_rows"] == 30


def test_a_broker_that_goes_away_is_waited_for(live, monkeypatch, capsys):
    live.send(live.events(DAY3))
    outage = threading.Timer(1.5, live.broker.set_up, [True])

    def assign(topic, offsets, real=TopicConsumer.assign):
        if offsets:
            live.broker.set_reachable(False)
            eventually(lambda: topic.poll(1) or topic._away)
            outage.start()
        real(topic, offsets)

    monkeypatch.setattr(TopicConsumer, "assign", assign)
    assert live.stream()["trained_rows"] == DAY_ROWS
    assert "does not answer" in (said := capsys.readouterr().err) and "Kafka is back" in said


def test_a_broker_that_is_never_there_and_a_wrong_topic_are_named(broker):
    broker.send([(0, b"{}")])
    with pytest.raises(RecmillError, match='no topic "event". Did you mean "events"'):
        topic_of(broker, topic="event").partitions()
    broker.set_reachable(False)
    (topic := topic_of(broker)).patience = 0.1
    with pytest.raises(RecmillError, match=f"Kafka at {broker.address} has not answered.*refused"):
        topic.partitions()


def test_security_settings_reach_the_client_and_nothing_else(live, monkeypatch, capfd):
    given_, secret = [], "swordfish-7"
    monkeypatch.setenv("KAFKA_PASSWORD", secret)
    monkeypatch.setattr(kafka, "Consumer", lambda own, real=kafka.Consumer: (given_.append(own), real(own))[1])
    options = {"sasl.password": "${KAFKA_PASSWORD}", "ssl.key.password": secret, "debug": "all"}
    live.configure(stream=live.sections["stream"] | {"options": options}).send(live.events(DAY3)[:90])
    result = live.stream("stream.options.sasl.username=ann")
    live.train()
    assert (given_[0]["sasl.password"], given_[0]["sasl.username"]) == (secret, "ann")

    shown = [json.dumps(result), repr(live.load().stream)]
    for wrong in (
        f"enable.sasl.queue.password={secret}",
        f"ssl.keystore.password=[{secret}]",
        "auto.offset.reset=latest",
    ):
        with pytest.raises(RecmillError, match="stream.options") as caught:
            live.stream(f"stream.options.{wrong}")
        shown.append(str(caught.value))
    files = [own for folder in (live.folder, live.deltas()[0].parents[5]) for own in folder.rglob("*") if own.is_file()]
    assert any(own.name == "pipeline_file.yaml" for own in files)
    assert [own for own in files if secret.encode() in own.read_bytes()] == [live.path]
    assert secret not in "".join([*shown, *capfd.readouterr()])


def test_a_bad_message_goes_to_the_rejects_and_takes_no_other_with_it(live, monkeypatch):
    rows = live.events(DAY3)[:300]
    assert any(row["price"] is None for row in rows)

    def changed(**fields):
        return json.dumps(rows[0] | fields).encode()

    bad = [
        (b'{"user": 1', "not JSON"),
        (b"\xff\xfe{}", "not JSON"),
        (b"[1, 2]", "not one JSON object"),
        (changed() + changed(), "not JSON"),
        (None, "empty"),
        (changed(ts=None), "no time"),
        (changed(ts="yesterday"), "not times"),
        (changed(ts=True), "cannot be read as times"),
        (changed(ts=7_000_000_000), "over a day from now"),
        (changed(price="dear"), "column price: values are not numbers"),
        (changed(price=[1, 2]), "price"),
        (changed(price={"a": 1}), "price"),
        (changed(user=1.5), "not ids"),
        (changed(user={"a": 1}), "column user"),
        (changed(item=[1, {"a": 2}]), "mixed lists"),
        (changed(clicked=None), "label click"),
        (changed(clicked=3), "must be 0 or 1"),
    ]
    messages = [json.dumps(row).encode() for row in rows]
    for number, (message, _) in enumerate(bad):
        messages.insert(10 * number + 3, message)
    live.broker.send((1, message) for message in messages)

    with interrupted_before_step(monkeypatch, 48 + 4) as patch:
        patch.setattr("trainer.stream.loop.CHUNK_ROWS", 64)
        live.stream("stream.publish_seconds=0.0001")
    assert live.rejects()
    result, rejects = live.stream(), live.rejects()
    assert (result["trained_rows"], result["rejected"], result["offsets"]["1"]) == (300, len(bad), len(messages))
    assert [(own["topic"], own["partition"], own["offset"]) for own in rejects] == [
        ("events", 1, 10 * n + 3) for n in range(len(bad))
    ]
    for own, (_, reason) in zip(rejects, bad, strict=True):
        assert reason in own["reason"], own
    assert rejects[0]["record"] == '{"user": 1' and json.loads(rejects[9]["record"])["price"] == "dear"


def test_a_bad_arrow_message_or_row_goes_to_the_rejects(live):
    def message(table):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()

    table = pa.Table.from_pylist(live.events(DAY3)[:10])
    spoilt = table.set_column(4, "price", pa.array([1.0] * 9 + [np.inf]))
    live.broker.send(
        (0, own) for own in (message(table), b"{}", message(table)[:-200], message(spoilt), message(table[:0]))
    )
    misdated = pa.array([MIDNIGHT * 1000]).cast(pa.timestamp("s"))
    live.broker.send([(0, message(table[:1].set_column(table.column_names.index("ts"), "ts", misdated)))])
    result = live.stream("stream.format=arrow")
    assert (result["trained_rows"], result["lag"]) == (19, 0)
    assert [own["offset"] for own in live.rejects()] == [1, 2, 3, 5] and "infinite" in live.rejects()[2]["reason"]


def test_a_field_that_no_message_has_is_named_and_old_events_are_passed_over(live, capsys):
    live.send({("prices" if name == "price" else name): own for name, own in row.items()} for row in live.events(DAY2))
    result = live.stream()
    assert (result["passed_over"], result["trained_rows"], result["delta"]) == (DAY_ROWS, 0, None)
    assert (
        'no message so far has "price", which features.price needs, so it is null. Did you mean "prices"'
        in capsys.readouterr().err
    )
