"""`recmill demo --stream`: replays the shop's newest day through a mock Kafka broker, with clicks on a new item."""

import csv
import json
from pathlib import Path
from typing import Any

from rich.console import Console

from features.runtime.console import say
from recmill.api import commands

PARTITIONS = 4
NEW_ITEM = "sku-new"
NEW_ITEM_INTERVAL = 100
"""One event in this many is turned into a click on `NEW_ITEM`."""


def show_stream(console: Console, pipeline_path: Path, events: Path) -> dict[str, Any]:
    """Trains on the stream, and prints the new item's score without and with the stream's deltas."""
    from recmill.examples.broker import Broker
    from trainer.server.model_reloader import ModelReloader

    with events.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows[::NEW_ITEM_INTERVAL]:
        row.update(item=NEW_ITEM, clicked="1")
    request = [{column: rows[0][column] for column in ("user", "item", "device", "position")}]
    say(f"Sending {events.name} to a mock Kafka broker. Every {NEW_ITEM_INTERVAL}th event is a click on {NEW_ITEM}.")
    with Broker(partitions=PARTITIONS) as broker:
        broker.send((int(row["user"]) % PARTITIONS, json.dumps(row).encode()) for row in rows)
        pipeline = commands.load_pipeline(
            pipeline_path, [f"stream={{brokers: '{broker.address}', topic: {broker.topic}}}"]
        )
        result = commands.stream(pipeline, restart=True, until_caught_up=True)
    for with_deltas, subject in ((False, "\nThe daily model"), (True, "With the stream's updates, a server")):
        uri = f"models:/{pipeline.data.name}@champion"
        served = ModelReloader(uri, pipeline.tracking_uri, sharder=None, poll_seconds=1, deltas=with_deltas).current
        score = served.scorer.predict(request)["score"][0].as_py()
        console.print(f"{subject} gives {NEW_ITEM} a score of {score:.2f} for user {request[0]['user']}.")
    return result
