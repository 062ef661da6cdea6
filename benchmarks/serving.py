"""Measures the latency of `recmill serve` beside `mlflow models serve` on one model, and swaps versions under load.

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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recmill.api import commands
from trainer.tracking.connection import connected
from trainer.tracking.registry import Registry

CANDIDATES = 100
ROUNDS = 10
ALIAS = "benchmark"


class TimedResponse(NamedTuple):
    """An HTTP response, and the time from sending its request to reading all of it."""

    seconds: float
    status: int
    body: bytes


class RequestSet(NamedTuple):
    """The bodies of some requests, and the local port and the route that they go to."""

    port: int
    route: str
    bodies: list[bytes]


def json_requests(port: int, route: str, documents: list[dict[str, Any]]) -> RequestSet:
    """Encodes the requests beforehand, so that encoding is not timed."""
    return RequestSet(port, route, [json.dumps(document).encode() for document in documents])


def sample_queries(folder: Path) -> list[dict[str, Any]]:
    """Returns 200 seeded queries from the demo's last day, each with a user's `context` and its `candidates`."""
    with max((folder / "events").glob("*.csv")).open() as file:
        events = list(csv.DictReader(file))
    items, rng = sorted({event["item"] for event in events}), random.Random(0)
    queries = []
    for event in rng.sample(events, 200):
        candidates = [{"item": item, "position": n % 10 + 1} for n, item in enumerate(rng.sample(items, CANDIDATES))]
        queries.append({"context": {"user": event["user"], "device": event["device"]}, "candidates": candidates})
    return queries


@contextmanager
def running_server(tracking_uri: str, *arguments: str) -> Iterator[int]:
    """Runs `python -m ARGUMENTS` as a server on loopback, and yields its port once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # One thread suits so few rows, and MLflow's server gets that too.
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri, "PATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=devnull, stderr=devnull, start_new_session=True) as process:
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


def send_requests(requests: RequestSet, count: int) -> list[TimedResponse]:
    """Sends `count` requests one after another over one connection, cycling through the bodies."""
    port, route, bodies = requests
    connection, responses = http.client.HTTPConnection("127.0.0.1", port), []
    for number in range(count):
        began = time.perf_counter()
        connection.request("POST", route, bodies[number % len(bodies)], {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = response.read()
        responses.append(TimedResponse(time.perf_counter() - began, response.status, body))
    return responses


def request_forms(queries: list[dict[str, Any]], recmill_port: int, mlflow_port: int) -> dict[str, RequestSet]:
    """Returns the same queries in each of the two forms that each server takes."""
    tables = [[query["context"] | candidate for candidate in query["candidates"]] for query in queries]
    splits = [{"columns": list(rows[0]), "data": [list(row.values()) for row in rows]} for rows in tables]
    to_recmill = partial(json_requests, recmill_port, "/predict")
    to_mlflow = partial(json_requests, mlflow_port, "/invocations")
    return {
        "recmill, context and candidates": to_recmill(queries),
        "recmill, rows": to_recmill([{"rows": rows} for rows in tables]),
        "MLflow, dataframe_split": to_mlflow([{"dataframe_split": split} for split in splits]),
        "MLflow, dataframe_records": to_mlflow([{"dataframe_records": rows} for rows in tables]),
    }


def compare_scores(forms: dict[str, RequestSet]) -> None:
    """Sends every request once, which also warms the servers up, and prints how far the forms' scores differ."""
    scores = []
    for requests in forms.values():
        answers = [json.loads(response.body) for response in send_requests(requests, len(requests.bodies))]
        scores.append([answer.get("scores") or [row["score"] for row in answer["predictions"]] for answer in answers])
    print(f"Scores differ by up to {np.abs(np.array(scores) - scores[0]).max():.1g}.")


def compare_latency(forms: dict[str, RequestSet], count: int, clients: int) -> None:
    """Sends `count` requests in each form, in `ROUNDS` turns, and prints each form's latency and throughput."""
    latencies: dict[str, list[float]] = {name: [] for name in forms}
    total_seconds = dict.fromkeys(forms, 0.0)
    with ThreadPoolExecutor(clients) as pool:
        for name in [*forms] * ROUNDS:
            began = time.perf_counter()
            jobs = [pool.submit(send_requests, forms[name], count // ROUNDS // clients) for _ in range(clients)]
            responses = [response for job in jobs for response in job.result()]
            assert {response.status for response in responses} == {200}
            latencies[name] += [response.seconds for response in responses]
            total_seconds[name] += time.perf_counter() - began
    mlflow_p50 = min(np.median(seconds) for name, seconds in latencies.items() if name.startswith("MLflow"))
    print("| Server and form | p50 | p99 | Requests a second | MLflow's better p50 over this |\n|---|---|---|---|---|")
    for name, seconds in latencies.items():
        p50, p99 = np.percentile(seconds, [50, 99])
        rate = len(seconds) / total_seconds[name]
        print(f"| {name} | {p50 * 1e3:.2f} ms | {p99 * 1e3:.2f} ms | {rate:,.0f} | {mlflow_p50 / p50:.2f} |")


def swap_under_load(requests: RequestSet, registry: Registry, version: int) -> None:
    """Moves the alias to `version` while four clients send requests, and prints who answered and how many failed."""
    with ThreadPoolExecutor(4) as pool, connected(registry.uri) as client:
        jobs = [pool.submit(send_requests, requests, 3000) for _ in range(4)]
        time.sleep(1)
        client.set_registered_model_alias(registry.name, ALIAS, str(version))
        responses = [response for job in jobs for response in job.result()]
    versions = Counter(json.loads(response.body).get("version") for response in responses if response.status == 200)
    failed, slowest = len(responses) - versions.total(), max(response.seconds for response in responses)
    print(f"Swap, 4 clients: answers by version {dict(versions)}, {failed} failed, slowest {slowest * 1e3:.0f} ms.")


def main() -> None:
    """Registers the demo's model twice more, compares the servers on the first version, and swaps to the second."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--clients", type=int, default=1)
    options = parser.parse_args()
    pipeline = commands.load_pipeline(options.folder / "pipeline.yaml")
    registry, queries = Registry(pipeline), sample_queries(options.folder)
    first_version, second_version = (commands.export(pipeline)["version"] for _ in range(2))
    with connected(registry.uri) as client:
        client.set_registered_model_alias(registry.name, ALIAS, str(first_version))

    model_uri = f"models:/{registry.name}/{first_version}"
    mlflow_command = ("mlflow", "models", "serve", "-m", model_uri, "--env-manager", "local")
    with running_server(registry.uri, "recmill", "serve", str(pipeline.path), "--alias", ALIAS) as recmill_port:
        with running_server(registry.uri, *mlflow_command) as mlflow_port:
            forms = request_forms(queries, recmill_port, mlflow_port)
            compare_scores(forms)
            compare_latency(forms, options.requests, options.clients)
        swap_under_load(json_requests(recmill_port, "/predict", queries), registry, second_version)


if __name__ == "__main__":
    main()
