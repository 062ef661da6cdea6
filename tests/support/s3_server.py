"""A real S3 server, SeaweedFS, on loopback or within a test's own network."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from pyarrow import fs

PORT_OPTIONS = [
    f"-{service}.port{protocol}" for service in ("master", "volume", "filer", "s3") for protocol in ("", ".grpc")
]


def find_weed():
    """Returns the path of SeaweedFS's command, or skips the test."""
    weed = shutil.which("weed", path=f"{sys.prefix}/s3/bin:{os.environ['PATH']}")
    return weed or pytest.skip("needs SeaweedFS: run packaging/s3-server.sh")


@contextmanager
def s3_server(folder, host="127.0.0.1"):
    """Yields a function from a path to its URI in a new bucket. It accepts the dummy keys that conftest.py sets."""
    weed = find_weed()
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = _free_ports(PORT_OPTIONS) | {
        "-ip": "127.0.0.1",
        "-ip.bind": "127.0.0.1",
        "-s3.ip.bind": host,
        "-dir": folder,
        "-s3.config": folder / "s3.json",
        "-s3.port.iceberg": 0,
        "-master.telemetry": "false",
        "-master.volumeSizeLimitMB": 64,
        "-volume.max": 32,
        "-volume.minFreeSpace": "10MiB",
        "-filer.localSocket": "filer.sock",
        "-s3.localSocket": "s3.sock",
    }
    command = [weed, "server", "-s3", *(f"{name}={value}" for name, value in options.items())]
    endpoint = f"{host}:{options['-s3.port']}"
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            _make_bucket(endpoint, server, folder / "log")
            yield lambda path: f"s3://bucket/{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        finally:
            server.kill()


def _free_ports(names):
    """A port for each name. All are held open together, so no two are the same."""
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


def _make_bucket(endpoint, server, log_path):
    """Tries until the server is ready to take a file."""
    storage = fs.S3FileSystem(endpoint_override=endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True)
    for _ in range(60):
        try:
            storage.create_dir("bucket")
            with storage.open_output_stream("bucket/ready") as file:
                file.write(b"1")
            return
        except OSError:
            if server.poll() is not None:
                break
            time.sleep(1)
    pytest.fail(f"SeaweedFS did not start: {log_path.read_text()[-2000:]}")
