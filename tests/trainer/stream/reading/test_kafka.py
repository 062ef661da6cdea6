"""Outages, wrong settings and secrets."""

import json
import threading

import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY3
from tests.support.servers import eventually
from tests.support.simulated.shop import DAY_ROWS
from tests.support.streams import consumer_of
from trainer.stream.reading import kafka
from trainer.stream.reading.kafka import TopicConsumer


@pytest.mark.slow
def test_the_stream_waits_out_an_outage(streaming_shop, monkeypatch, capsys):
    streaming_shop.send(streaming_shop.events(DAY3))
    recovery, real_assign = threading.Timer(1.5, streaming_shop.broker.set_reachable, [True]), TopicConsumer.assign

    def assign_during_outage(consumer, offsets):
        if offsets:
            streaming_shop.broker.set_reachable(False)
            eventually(lambda: consumer.poll(1) or consumer._unreachable)
            recovery.start()
        real_assign(consumer, offsets)

    monkeypatch.setattr(TopicConsumer, "assign", assign_during_outage)
    assert streaming_shop.stream()["trained_rows"] == DAY_ROWS
    stderr = capsys.readouterr().err
    assert "does not answer" in stderr
    assert "Kafka is back" in stderr


def test_a_misspelt_topic_gets_a_suggestion(broker):
    broker.send([(0, b"{}")])
    with pytest.raises(RecmillError, match='no topic "event". Did you mean "events"'):
        consumer_of(broker, topic="event").partitions()


def test_a_broker_that_never_answers_is_named_with_the_cause(broker, monkeypatch):
    monkeypatch.setattr(kafka, "REQUEST_SECONDS", 0.5)
    broker.set_reachable(False)
    consumer = consumer_of(broker)
    consumer.connect_seconds = 0.1
    with pytest.raises(RecmillError, match=f"Kafka at {broker.address} has not answered.*refused"):
        consumer.partitions()


@pytest.mark.slow
def test_secrets_reach_the_client_but_no_file_or_output(streaming_shop, monkeypatch, capfd):
    secret, client_configs, real_consumer = "swordfish-7", [], kafka.Consumer

    def recording_consumer(config):
        client_configs.append(config)
        return real_consumer(config)

    monkeypatch.setenv("KAFKA_PASSWORD", secret)
    monkeypatch.setattr(kafka, "Consumer", recording_consumer)
    options = {"sasl.password": "${KAFKA_PASSWORD}", "ssl.key.password": secret, "debug": "all"}
    streaming_shop.configure(stream=streaming_shop.sections["stream"] | {"options": options})
    streaming_shop.send(streaming_shop.events(DAY3)[:90])
    result = streaming_shop.stream("stream.options.sasl.username=ann")
    streaming_shop.train()
    assert (client_configs[0]["sasl.password"], client_configs[0]["sasl.username"]) == (secret, "ann")

    outputs = [json.dumps(result), repr(streaming_shop.load().stream)]
    for bad_option in (
        f"enable.sasl.queue.password={secret}",
        f"ssl.keystore.password=[{secret}]",
        "auto.offset.reset=latest",
    ):
        with pytest.raises(RecmillError, match="stream.options") as caught:
            streaming_shop.stream(f"stream.options.{bad_option}")
        outputs.append(str(caught.value))
    artifacts = streaming_shop.deltas()[0].parents[5]
    files = [path for folder in (streaming_shop.folder, artifacts) for path in folder.rglob("*") if path.is_file()]
    assert any(path.name == "pipeline_file.yaml" for path in files)
    assert [path for path in files if secret.encode() in path.read_bytes()] == [streaming_shop.path]
    assert secret not in "".join([*outputs, *capfd.readouterr()])
