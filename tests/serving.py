"""Servers on loopback, and requests to them."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn


def call(port, route, body=None, **headers):
    """The status, and the answer as JSON if it is that."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", route, content, {"Content-Type": "application/json"} | headers
    )
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if text.startswith("{") else text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if found := condition():
                return found
        time.sleep(0.05)
    raise AssertionError("It never came about.")


@contextmanager
def in_a_thread(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_a_process(*arguments, cwd=None, port=None, **variables):
    """`python -m` with these arguments, from when it is healthy."""
    port = port or free_port()
    command = [sys.executable, "-P", "-m", *map(str, arguments), "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    with subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True) as process:
        try:
            eventually(lambda: process.poll() is not None or call(port, "/health")[0] == 200)
            assert process.poll() is None
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
