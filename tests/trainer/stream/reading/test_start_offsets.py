"""The offsets that each value of `--from` gives."""

import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1_START
from tests.support.streams import OVERFLOWING_MESSAGES, consumer_of
from trainer.stream.reading.start_offsets import StartPosition, checked_offsets, first_offsets

EXPECTED_OFFSETS = {
    "2025-03-01T00:00:03": [6, 0, 2],
    "2025-03-01T05:30:01+05:30": [2, 0, 1],
    "2025-02-01": [0, 0, 0],
    "model": [8, 0, 2],
    "earliest": [0, 0, 0],
    "latest": [12, 0, 2],
    "0:5,1:0,2=1": [5, 0, 1],
}
EXPECTED_ERRORS = {"0:5": "each partition", "0:13,1:0,2:0": "ends at offset 12", "soon": "expected", "17": "expected"}


def test_it_starts_from_a_time_from_offsets_or_from_either_end(broker):
    for second in range(6):
        partitions = [0, 0, 2] if second < 2 else [0, 0]
        broker.send([(partition, b"{}") for partition in partitions], timestamp=(DAY1_START + second) * 1000)
    consumer, data_end = consumer_of(broker), (DAY1_START + 4) * 10**6
    for text, offsets in EXPECTED_OFFSETS.items():
        assert first_offsets(consumer, StartPosition.parse(text, "UTC"), data_end) == dict(enumerate(offsets)), text
    for text, problem in EXPECTED_ERRORS.items():
        with pytest.raises(RecmillError, match=problem):
            first_offsets(consumer, StartPosition.parse(text, "UTC"), 0)


def test_expired_offsets_are_an_error_at_a_resume_at_a_start_and_while_reading(broker):
    broker.send(OVERFLOWING_MESSAGES)
    consumer, data_end = consumer_of(broker), DAY1_START * 10**6
    with pytest.raises(RecmillError, match=r"Offsets 3 to \d+ of events, partition 1, have expired"):
        checked_offsets(consumer, {0: 0, 1: 3})
    with pytest.raises(RecmillError, match="no longer reaches back to 2025-03-01 00:00 UTC, where the data"):
        first_offsets(consumer, StartPosition("model"), data_end)
    offsets = first_offsets(consumer, StartPosition("model", allow_expired=True), data_end)
    assert offsets[1] == consumer.retained_offsets(1).start > 3
    consumer.assign({1: 3})
    with pytest.raises(RecmillError, match="no longer has offset 3 of events, partition 1"):
        while not consumer.poll(10):
            pass
