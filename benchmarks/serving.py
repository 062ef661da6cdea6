"""Latency of `recmill serve` beside `mlflow models serve` on the same model, and a version swap under load.

    python benchmarks/serving.py FOLDER [--requests 3000] [--clients 1]

FOLDER is where `recmill demo` has run. A request has one user and 100 of the shop's items. MLflow's server knows no
context, so it gets the 100 whole rows, in the quicker of its two forms of a data frame.
"""

import argparse
import csv
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from recmill.api import commands
from trainer.tracking.connection import connected
from trainer.tracking.registry import Registry

CANDIDATES, ROUNDS, ALIAS = 100, 10, "benchmark"


def some_requests(folder: Path) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    with max((folder / "events").glob("*.csv")).open() as file:
        events, rng = list(csv.DictReader(file)), random.Random(0)
    items = sorted({event["item"] for event in events})
    return [
        (
            {"user": event["user"], "device": event["device"]},
            [{"item": item, "position": n % 10 + 1} for n, item in enumerate(rng.sample(items, CANDIDATES))],
        )
        for event in rng.sample(events, 200)
    ]


@contextmanager
def server(tracking_uri: str, *arguments: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # One thread suits so few rows, and MLflow's server gets that too.
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri, "PATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    connection = http.client.HTTPConnection("127.0.0.1", port)
                    connection.request("GET", "/health")
                    connection.getresponse().read()
                    break
                time.sleep(0.2)
            yield port
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def ask(port: int, route: str, bodies: list[bytes], count: int) -> list[tuple[float, int, bytes]]:
    """Each request's seconds, status and answer, over one connection."""
    connection, results = http.client.HTTPConnection("127.0.0.1", port), []
    for number in range(count):
        began = time.perf_counter()
        connection.request("POST", route, bodies[number % len(bodies)], {"Content-Type": "application/json"})
        answer = (response := connection.getresponse()).read()
        results.append((time.perf_counter() - began, response.status, answer))
    return results


def compare(ours: int, theirs: int, folder: Path, requests: int, clients: int) -> None:
    asked = some_requests(folder)
    rows = [[context | candidate for candidate in candidates] for context, candidates in asked]
    split = [{"columns": list(own[0]), "data": [list(row.values()) for row in own]} for own in rows]
    ways: dict[str, tuple[int, str, list[Any]]] = {
        "recmill, context and candidates": (ours, "/predict", [{"context": c, "candidates": own} for c, own in asked]),
        "recmill, rows": (ours, "/predict", [{"rows": own} for own in rows]),
        "MLflow, dataframe_split": (theirs, "/invocations", [{"dataframe_split": own} for own in split]),
        "MLflow, dataframe_records": (theirs, "/invocations", [{"dataframe_records": own} for own in rows]),
    }
    encoded = {name: (port, route, [json.dumps(b).encode() for b in own]) for name, (port, route, own) in ways.items()}
    answers = ([json.loads(answer) for *_, answer in ask(*way, len(asked))] for way in encoded.values())
    first, *others = (
        [own.get("scores") or [p["score"] for p in own["predictions"]] for own in each] for each in answers
    )
    print(f"Scores differ by up to {max(np.abs(np.array(other) - first).max() for other in others):.1g}.")

    seconds, spent = {name: list[float]() for name in ways}, dict.fromkeys(ways, 0.0)
    with ThreadPoolExecutor(clients) as pool:
        for name in [*ways] * ROUNDS:
            began = time.perf_counter()
            jobs = [pool.submit(ask, *encoded[name], requests // ROUNDS // clients) for _ in range(clients)]
            results = [result for job in jobs for result in job.result()]
            assert {status for _, status, _ in results} == {200}
            seconds[name] += [took for took, *_ in results]
            spent[name] += time.perf_counter() - began
    best = min(np.median(own) for name, own in seconds.items() if name.startswith("MLflow"))
    print("| Server and form | p50 | p99 | Requests a second | MLflow's better p50 over this |\n|---|---|---|---|---|")
    for name, own in seconds.items():
        p50, p99 = np.percentile(own, [50, 99])
        print(
            f"| {name} | {p50 * 1e3:.2f} ms | {p99 * 1e3:.2f} ms | {len(own) / spent[name]:,.0f} | {best / p50:.2f} |"
        )


def swap_under_load(port: int, folder: Path, registry: Registry, version: int) -> None:
    bodies = [json.dumps({"context": c, "candidates": own}).encode() for c, own in some_requests(folder)]
    with ThreadPoolExecutor(4) as pool, connected(registry.uri) as client:
        jobs = [pool.submit(ask, port, "/predict", bodies, 3000) for _ in range(4)]
        time.sleep(1)
        client.set_registered_model_alias(registry.name, ALIAS, str(version))
        results = [result for job in jobs for result in job.result()]
    versions = Counter(json.loads(answer).get("version") for _, status, answer in results if status == 200)
    failed, slowest = len(results) - versions.total(), max(took for took, *_ in results)
    print(f"Swap, 4 clients: answers by version {dict(versions)}, {failed} failed, slowest {slowest * 1e3:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--clients", type=int, default=1)
    arguments = parser.parse_args()
    pipeline = commands.load(arguments.folder / "pipeline.yaml")
    registry, (first, second) = Registry(pipeline), (commands.export(pipeline)["version"] for _ in range(2))
    with connected(registry.uri) as client:
        client.set_registered_model_alias(registry.name, ALIAS, str(first))
    theirs = ("mlflow", "models", "serve", "-m", f"models:/{registry.name}/{first}", "--env-manager", "local")
    with server(registry.uri, "recmill", "serve", str(pipeline.path), "--alias", ALIAS) as port:
        with server(registry.uri, *theirs) as other:
            compare(port, other, arguments.folder, arguments.requests, arguments.clients)
        swap_under_load(port, arguments.folder, registry, second)


if __name__ == "__main__":
    main()
