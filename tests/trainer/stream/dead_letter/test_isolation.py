"""A bad message goes to the rejects, and takes no other with it."""

import json

import numpy as np
import pyarrow as pa

from tests.support.checkpoints import interrupted_before_step
from tests.support.project import DAY1_START, DAY3
from tests.support.streams import CHAMPION_STEPS, arrow_message


def test_each_bad_json_message_is_rejected_once_even_across_a_crash(streaming_shop, monkeypatch):
    events = streaming_shop.events(DAY3)[:300]
    assert any(event["price"] is None for event in events)

    def changed(**fields):
        return json.dumps(events[0] | fields).encode()

    reason_of_message = {
        b'{"user": 1': "not JSON",
        b"\xff\xfe{}": "not JSON",
        b"[1, 2]": "not one JSON object",
        changed() + changed(): "not JSON",
        None: "empty",
        changed(ts=None): "no time",
        changed(ts="yesterday"): "not times",
        changed(ts=True): "cannot be read as times",
        changed(ts=7_000_000_000): "over a day from now",
        changed(price="dear"): "column price: values are not numbers",
        changed(price=[1, 2]): "price",
        changed(price={"a": 1}): "price",
        changed(user=1.5): "not ids",
        changed(user={"a": 1}): "column user",
        changed(item=[1, {"a": 2}]): "mixed lists",
        changed(clicked=None): "label click",
        changed(clicked=3): "must be 0 or 1",
    }
    bad_offsets = [10 * index + 3 for index in range(len(reason_of_message))]
    messages = [json.dumps(event).encode() for event in events]
    for offset, message in zip(bad_offsets, reason_of_message, strict=True):
        messages.insert(offset, message)
    streaming_shop.broker.send((1, message) for message in messages)

    with interrupted_before_step(monkeypatch, CHAMPION_STEPS + 4) as patch:
        patch.setattr("trainer.stream.loop.CHUNK_ROWS", 64)
        streaming_shop.stream("stream.publish_seconds=0.0001")
    assert streaming_shop.rejects()
    result, rejects = streaming_shop.stream(), streaming_shop.rejects()
    assert (result["trained_rows"], result["rejected"], result["offsets"]["1"]) == (300, 17, len(messages))
    positions = [(reject["topic"], reject["partition"], reject["offset"]) for reject in rejects]
    assert positions == [("events", 1, offset) for offset in bad_offsets]
    for reject, reason in zip(rejects, reason_of_message.values(), strict=True):
        assert reason in reject["reason"], reject
    assert rejects[0]["record"] == '{"user": 1'
    assert json.loads(rejects[9]["record"])["price"] == "dear"


def test_a_bad_arrow_message_is_rejected_whole_and_a_bad_row_alone(streaming_shop):
    table = pa.Table.from_pylist(streaming_shop.events(DAY3)[:10])
    infinite_price = table.set_column(4, "price", pa.array([1.0] * 9 + [np.inf]))
    far_future = pa.array([DAY1_START * 1000]).cast(pa.timestamp("s"))
    misdated = table[:1].set_column(table.column_names.index("ts"), "ts", far_future)
    messages = [
        arrow_message(table),
        b"{}",
        arrow_message(table)[:-200],
        arrow_message(infinite_price),
        arrow_message(table[:0]),
        arrow_message(misdated),
    ]
    streaming_shop.broker.send((0, message) for message in messages)
    result, rejects = streaming_shop.stream("stream.format=arrow"), streaming_shop.rejects()
    assert (result["trained_rows"], result["lag"]) == (19, 0)
    assert [reject["offset"] for reject in rejects] == [1, 2, 3, 5]
    assert "infinite" in rejects[2]["reason"]
