"""HTTP servers on loopback, and requests to them."""

import http.client
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvicorn

from tests.support.forking import ForkedProcess


def http_request(port, route, body=None, host="127.0.0.1", **headers):
    """GETs the route, or POSTs `body` to it. Returns the status and the response, parsed if it is a JSON object."""
    method = "GET" if body is None else "POST"
    content = json.dumps(body) if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request(method, route, content, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=120):
    """Calls `condition` until it returns something true, and returns that. A refused connection counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise AssertionError(f"The condition was still false after {seconds} s.")


@contextmanager
def server_thread(app):
    """Serves an ASGI app from a thread of this process. Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_process(module, *arguments, cwd=None, port=None, host="127.0.0.1", **variables):
    """Runs `python -m module arguments --host … --port …` in a forked process. Yields the port once it is healthy."""
    port = port or free_port()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    with ForkedProcess(module, *arguments, "--host", host, "--port", port, cwd=cwd, env=environment) as server:
        eventually(lambda: server.poll() is not None or http_request(port, "/health", host=host)[0] == 200)
        assert server.poll() is None, server.stderr
        try:
            yield port
        finally:
            server.signal_group(signal.SIGTERM)
            server.wait()
