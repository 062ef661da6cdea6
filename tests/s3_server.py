"""A real S3 server, SeaweedFS, on loopback."""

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

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
PORTS = [f"-{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@contextmanager
def s3_server(folder):
    """Gives a function from a path to its URI in a new bucket."""
    weed = shutil.which("weed", path=f"{sys.prefix}/s3/bin:{os.environ['PATH']}")
    if not weed:
        pytest.skip("needs SeaweedFS: run packaging/s3-server.sh")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in PORTS}
    keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | dict.fromkeys(("-ip", "-ip.bind", "-s3.ip.bind"), "127.0.0.1")
    options |= {"-dir": folder, "-s3.config": folder / "s3.json", "-s3.port.iceberg": 0, "-master.telemetry": "false"}
    options |= {"-master.volumeSizeLimitMB": 64, "-volume.max": 32, "-volume.minFreeSpace": "10MiB"}
    options |= {"-filer.localSocket": "filer.sock", "-s3.localSocket": "s3.sock"}
    command, endpoint = (
        [weed, "server", "-s3", *(f"{k}={v}" for k, v in options.items())],
        f"127.0.0.1:{ports['-s3.port']}",
    )
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            _make_bucket(endpoint, server, folder / "log")
            yield lambda path: f"s3://bucket/{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        finally:
            server.kill()


def _make_bucket(endpoint, server, log):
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
    pytest.fail(f"SeaweedFS did not start: {log.read_text()[-2000:]}")
