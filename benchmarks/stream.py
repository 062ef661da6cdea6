"""Measures how fast `recmill stream` trains, how soon a new item reaches `recmill serve`, and how large deltas are.

    python -m benchmarks.stream [--rows 300000] [--rate 1000] [--trials 5]

The events are simulated, and the broker is librdkafka's mock, in this process. The stream has its default settings.
"""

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

from benchmarks.common.command_line import new_parser
from benchmarks.serving import json_requests, running_server, send_requests
from features.columns.hashing import hash_texts
from recmill.examples.broker import Broker

USERS, ITEMS = 1_000_000, 200_000
PARTITIONS = 32
DAY_SECONDS = 86_400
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


def simulate_events(rng: np.random.Generator, rows: int, start: float, stop: float) -> pa.Table:
    """Returns events in time order between two Unix times, in seconds. A few users and items have most of them."""
    user = (USERS ** rng.random(rows)).astype(np.int64)
    item = (ITEMS ** rng.random(rows)).astype(np.int64)
    position = rng.integers(1, 13, size=rows)
    logit = np.sin(user) + np.sin(item * 1.7) - 0.5 * np.log(position)
    columns = {"ts": (np.sort(rng.uniform(start, stop, rows)) * 1000).astype(np.int64), "user": user, "item": item}
    clicked = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int64)
    return pa.table(columns | {"device": rng.integers(3, size=rows), "position": position, "clicked": clicked})


def send(broker: Broker, rows: list[dict[str, Any]]) -> None:
    """Sends events as JSON messages, spread over the partitions by their time."""
    broker.send((row["ts"] % PARTITIONS, json.dumps(row, separators=(",", ":")).encode()) for row in rows)


def start_recmill(*arguments: object) -> subprocess.Popen[bytes]:
    """Starts a recmill command in a new process."""
    return subprocess.Popen([sys.executable, "-m", "recmill", *map(str, arguments), "--json"], stdout=subprocess.PIPE)


def result_of(job: subprocess.Popen[bytes]) -> dict[str, Any]:
    """Waits for a command of `start_recmill` to end, and returns its JSON result."""
    return dict(json.loads(job.communicate()[0]))


def time_new_item(broker: Broker, port: int, item: int) -> str:
    """Sends an item's first events, waits until the server scores it unlike an unknown item, and describes the wait.

    The unknown item is `-item`, which has no events.
    """
    context, began = {"user": 1, "device": 0, "position": 1}, time.monotonic()
    query = {"context": context | {"seen": []}, "candidates": [{"item": item}, {"item": -item}]}
    request = json_requests(port, "/predict", [query])
    clicks = [context | {"ts": int(time.time() * 1000), "user": n + 1, "item": item, "clicked": 1} for n in range(20)]
    send(broker, clicks)
    while time.monotonic() < began + 300:
        (response,) = send_requests(request, 1)
        score, unknown_score = json.loads(response.body)["scores"]
        if abs(score - unknown_score) > 1e-4:  # the last bits differ with a row's place in its batch
            break
        time.sleep(0.1)
    seconds = time.monotonic() - began
    return f"A new item was served after {seconds:.1f} s: {score:.3f}, where an unknown one has {unknown_score:.3f}."


def new_items(count: int) -> list[int]:
    """Returns unused ids for which `id` and `-id` are in one ZCH bucket, and so share its out-of-vocabulary row."""

    def buckets(ids: np.ndarray) -> np.ndarray:
        return hash_texts(pa.array(ids).cast(pa.string())) % 4

    unused = np.arange(ITEMS, ITEMS + 100 * count)
    return list(unused[buckets(unused) == buckets(-unused)][:count].tolist())


def measure_replay(file: Path) -> None:
    """Streams until the topic is caught up with, and prints the speed, and the AUC beside the daily model's."""
    result = result_of(start_recmill("stream", file, "--until-caught-up"))
    run = MlflowClient(_tracking_uri(file)).get_run(result["run_id"]).info
    seconds = (run.end_time - run.start_time) / 1000
    auc, daily_auc = result["metrics"]["auc"], result["daily_metrics"]["auc"]
    print(f"Replayed {result['trained_rows']:,} events at {result['trained_rows'] / seconds:,.0f} a second.")
    print(f"AUC of the newest, before learning them: {auc:.4f}; the daily model's: {daily_auc:.4f}.")


def measure_live(broker: Broker, file: Path, rate: int, trials: int) -> None:
    """Streams and serves under `rate` events a second, and prints the waits for new items and the deltas' sizes."""
    rng, stopped = np.random.default_rng(1), threading.Event()

    def send_traffic() -> None:
        sent_until = time.time()
        while not stopped.wait(0.2):
            now = time.time()
            send(broker, simulate_events(rng, int(rate * (now - sent_until)), sent_until, now).to_pylist())
            sent_until = now

    job, waits = start_recmill("stream", file), []
    with running_server(_tracking_uri(file), "recmill", "serve", str(file)) as port:
        threading.Thread(target=send_traffic).start()
        try:
            time.sleep(30)
            for item in new_items(trials):
                time.sleep(rng.uniform(0, 15))
                waits.append(time_new_item(broker, port, item))
        finally:
            stopped.set()
            job.send_signal(signal.SIGTERM)
    first_delta_bytes, *later_delta_bytes = result_of(job)["delta_bytes"]
    print("\n".join(waits))
    print(f"At {rate:,} events a second, the median delta has {decimal(int(np.median(later_delta_bytes)))}.")
    print(f"The whole delta at the start has {decimal(first_delta_bytes)}.")


def measure_full_export(file: Path, output: Path) -> None:
    """Exports the streamed model whole, and prints its size, for comparison with a delta's."""
    result_of(start_recmill("export", file, "--stream", "--output", output))
    sizes = {path.name: path.stat().st_size for path in (output / "artifacts/export").iterdir()}
    tensor_bytes = sum(size for name, size in sizes.items() if name.endswith(".safetensors"))
    print(f"A full export has {decimal(sum(sizes.values()))}, of which {decimal(tensor_bytes)} are weights and maps.")


def _tracking_uri(file: Path) -> str:
    return f"sqlite:///{file.parent}/mlflow.db"


def main() -> None:
    """Trains a daily model on three days, fills the topic with yesterday and today, and takes the measurements."""
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=300_000, help="Events a day.")
    parser.add_argument("--rate", type=int, default=1000, help="Live events a second.")
    parser.add_argument("--trials", type=int, default=5, help="How many new items are timed.")
    options = parser.parse_args()
    rng, midnight = np.random.default_rng(0), time.time() // DAY_SECONDS * DAY_SECONDS
    with tempfile.TemporaryDirectory() as scratch, Broker(partitions=PARTITIONS) as broker:
        folder = Path(scratch)
        (folder / "events").mkdir()
        day_starts = [midnight - days_ago * DAY_SECONDS for days_ago in (3, 2, 1)]
        days = [simulate_events(rng, options.rows, start, start + DAY_SECONDS) for start in day_starts]
        for number, day in enumerate(days):
            pq.write_table(day, folder / "events" / f"{number}.parquet")
        file = folder / "pipeline.yaml"
        stream = {"stream": {"brokers": broker.address, "topic": broker.topic}}
        file.write_text(yaml.safe_dump(PIPELINE | stream, sort_keys=False))
        result_of(start_recmill("run", file))

        today = simulate_events(rng, options.rows, midnight, time.time())
        send(broker, [*days[-1].to_pylist(), *today.to_pylist()])
        measure_replay(file)
        measure_live(broker, file, options.rate, options.trials)
        measure_full_export(file, folder / "full")


if __name__ == "__main__":
    main()
