"""`recmill demo --stream`: the shop's newest day comes through a stand-in for Kafka, with an item that is new."""

import csv
import json
from pathlib import Path
from typing import Any

from rich.console import Console

from features.runtime.console import say
from recmill import commands

PARTITIONS, NEW_ITEM, EVERY = 4, "sku-new", 100


def show_stream(out: Console, path: Path, events: Path) -> dict[str, Any]:
    from recmill.examples.broker import Broker
    from trainer.server.model_reloader import ModelReloader

    with events.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows[::EVERY]:
        row.update(item=NEW_ITEM, clicked="1")
    asked = [{name: rows[0][name] for name in ("user", "item", "device", "position")}]
    say(f"Sending {events.name} to a mock Kafka broker. Every {EVERY}th event is a click on {NEW_ITEM}.")
    with Broker(partitions=PARTITIONS) as broker:
        broker.send((int(row["user"]) % PARTITIONS, json.dumps(row).encode()) for row in rows)
        pipeline = commands.load(path, [f"stream={{brokers: '{broker.address}', topic: {broker.topic}}}"])
        result = commands.stream(pipeline, restart=True, until_caught_up=True)
    for deltas, name in ((False, "\nThe daily model"), (True, "With the stream's deltas, a server")):
        served = ModelReloader(f"models:/{pipeline.data.name}@champion", pipeline.tracking_uri, None, 1, deltas).current
        score = served.scorer.predict(asked)["score"][0].as_py()
        out.print(f"{name} gives {NEW_ITEM} a score of {score:.2f} for user {asked[0]['user']}.")
    return result
