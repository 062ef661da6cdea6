"""How fast `recmill stream` learns, how soon a new item reaches `recmill serve`, and how large its deltas are.

    python -m benchmarks.stream [--rows 300000] [--rate 1000] [--trials 5]

The events are simulated, and the broker is librdkafka's mock, in this process. The stream has its default settings.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from mlflow import MlflowClient
from rich.filesize import decimal

from benchmarks.serving import ask, server
from features.columns.hashing import hash_texts
from recmill.examples.broker import Broker

USERS, ITEMS, PARTITIONS, DAY = 1_000_000, 200_000, 32, 86_400
PIPELINE: dict[str, Any] = {
    "name": "live",
    "source": {"path": "events", "time": "ts"},
    "labels": {"click": "clicked"},
    "features": {
        "user": {"type": "id", "zch": {"size": 2**20}},
        "item": {"type": "id", "zch": {"size": 2**18}},
        "device": {"type": "id", "hash_bucket_size": 16},
        "position": {"type": "raw", "normalizer": "log1p"},
        "seen": {"type": "history", "input": "item", "by": "user", "length": 10, "refresh": "event"},
        "appeal": {"type": "rate", "input": "click", "by": "item", "window": "7d", "prior": 0.3, "smoothing": 10},
    },
    "model": {"type": "deepfm", "embedding_dim": 16},
    "tracking": {"report": False},
}


def events(rng: np.random.Generator, rows: int, start: float, stop: float) -> pa.Table:
    """A few users and items have most of them."""
    user, item = ((size ** rng.random(rows)).astype(np.int64) for size in (USERS, ITEMS))
    position = rng.integers(1, 13, size=rows)
    logit = np.sin(user) + np.sin(item * 1.7) - 0.5 * np.log(position)
    columns = {"ts": (np.sort(rng.uniform(start, stop, rows)) * 1000).astype(np.int64), "user": user, "item": item}
    clicked = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int64)
    return pa.table(columns | {"device": rng.integers(3, size=rows), "position": position, "clicked": clicked})


def send(broker: Broker, rows: list[dict[str, Any]]) -> None:
    broker.send((row["ts"] % PARTITIONS, json.dumps(row, separators=(",", ":")).encode()) for row in rows)


def recmill(*arguments: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "recmill", *map(str, arguments), "--json"], stdout=subprocess.PIPE)


def result_of(job: subprocess.Popen[bytes]) -> dict[str, Any]:
    return dict(json.loads(job.communicate()[0]))


def seconds_to_serve(broker: Broker, port: int, item: int) -> tuple[float, float, float]:
    """From an item's first events until it scores otherwise than a twin that has had none. And both scores."""
    row, began = {"user": 1, "device": 0, "position": 1}, time.monotonic()
    body = json.dumps({"context": row | {"seen": []}, "candidates": [{"item": item}, {"item": -item}]}).encode()
    send(broker, [row | {"ts": int(time.time() * 1000), "user": n + 1, "item": item, "clicked": 1} for n in range(20)])
    while time.monotonic() < began + 300:
        scores = json.loads(ask(port, "/predict", [body], 1)[0][2])["scores"]
        if abs(scores[0] - scores[1]) > 1e-4:  # the last bits differ with a row's place in its batch
            break
        time.sleep(0.1)
    return time.monotonic() - began, scores[0], scores[1]


def twin_bucket_items(count: int) -> list[int]:
    """New items whose negatives share their bucket, and so their unknown row."""
    numbers = np.arange(ITEMS, ITEMS + 100 * count)
    own, twin = (hash_texts(pa.array(each).cast(pa.string())) % 4 for each in (numbers, -numbers))
    return list(numbers[own == twin][:count].tolist())


def live(broker: Broker, file: Path, rate: int, trials: int) -> None:
    rng, ended = np.random.default_rng(1), threading.Event()

    def traffic() -> None:
        last = time.time()
        while not ended.wait(0.2):
            send(broker, events(rng, int(rate * (time.time() - last)), last, last := time.time()).to_pylist())

    job = recmill("stream", file)
    with server(f"sqlite:///{file.parent}/mlflow.db", "recmill", "serve", str(file)) as port:
        threading.Thread(target=traffic).start()
        try:
            time.sleep(30)
            found = []
            for item in twin_bucket_items(trials):
                time.sleep(rng.uniform(0, 15))
                found.append(seconds_to_serve(broker, port, item))
        finally:
            ended.set()
            job.send_signal(signal.SIGTERM)
    whole, *steps = result_of(job)["delta_bytes"]
    for seconds, own, unknown in found:
        print(f"A new item was served after {seconds:.1f} s: {own:.3f}, where an unknown one has {unknown:.3f}.")
    print(f"At {rate:,} events a second, the median delta has {decimal(int(np.median(steps)))}.")
    print(f"The whole delta at the start has {decimal(whole)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("rows", 300_000), ("rate", 1000), ("trials", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given, rng, today = parser.parse_args(), np.random.default_rng(0), time.time() // DAY * DAY
    with tempfile.TemporaryDirectory() as scratch, Broker(partitions=PARTITIONS) as broker:
        folder = Path(scratch)
        (folder / "events").mkdir()
        days = [events(rng, given.rows, today - n * DAY, today - (n - 1) * DAY) for n in (3, 2, 1)]
        for number, day in enumerate(days):
            pq.write_table(day, folder / "events" / f"{number}.parquet")
        stream = {"stream": {"brokers": broker.address, "topic": broker.topic}}
        (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(PIPELINE | stream, sort_keys=False))
        result_of(recmill("run", file))

        send(broker, [*days[-1].to_pylist(), *events(rng, given.rows, today, time.time()).to_pylist()])
        replay = result_of(recmill("stream", file, "--until-caught-up"))
        run = MlflowClient(f"sqlite:///{folder}/mlflow.db").get_run(replay["run_id"]).info
        seconds, ours, daily = (run.end_time - run.start_time) / 1000, replay["metrics"], replay["daily_metrics"]
        print(f"Replayed {replay['trained_rows']:,} events at {replay['trained_rows'] / seconds:,.0f} a second.")
        print(f"AUC of the newest, before learning them: {ours['auc']:.4f}; the daily model's: {daily['auc']:.4f}.")

        live(broker, file, given.rate, given.trials)
        result_of(recmill("export", file, "--stream", "--output", folder / "full"))
        files = list((folder / "full/artifacts/export").iterdir())
        every, weights = (sum(own.stat().st_size for own in files if own.name.endswith(end)) for end in ("", "tensors"))
        print(f"A full export has {decimal(every)}, of which {decimal(weights)} are weights and maps.")


if __name__ == "__main__":
    main()
