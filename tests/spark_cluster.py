"""A standalone Spark cluster on loopback. Its workers have two addresses, as Spark speculates only on another host."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.project import spark_environment


@contextmanager
def standalone_cluster(folder):
    """Gives the master's URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, worker = f"spark://127.0.0.1:{port}", ["--cores", "1", "--memory", "1g"]
    daemons = [("master.Master", "127.0.0.1", ["--port", str(port)])] + [
        ("worker.Worker", host, [*worker, "--work-dir", folder / host, url]) for host in ("127.0.0.1", "127.0.0.2")
    ]
    with ExitStack() as stack:
        for kind, host, options in daemons:
            settings = {"SPARK_LOCAL_IP": host, "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
            daemon = subprocess.Popen(
                ["spark-class", f"org.apache.spark.deploy.{kind}", "--host", host, "--webui-port", "0", *options],
                env=spark_environment() | settings,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(daemon.wait)
            stack.callback(os.killpg, daemon.pid, signal.SIGKILL)
        yield url
