"""Connects to Ray: to a cluster by its address, or to an *embedded* one on this machine, which ends with the job."""

import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from features.runtime.errors import RecmillError

_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def connect_to_ray(address: str | None, cpus: int) -> Iterator[None]:
    """Connects for the block. A program that has started Ray itself keeps that one.

    Without an address it starts an embedded Ray that offers `cpus` CPUs, however many the machine has.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray never restores the SIGTERM handler
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        quiet_options = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            if address:
                ray.init(address, **quiet_options)
            else:
                _start_embedded(stack, cpus, quiet_options)
        except (ConnectionError, OSError, ValueError, RuntimeError) as error:
            ray.shutdown()
            problem = (
                f"train.ray.address: cannot join Ray at {address.partition('?')[0]}" if address else "Cannot start Ray"
            )
            raise RecmillError(f"{problem}: {str(error).strip().splitlines()[0]}") from None
        stack.callback(ray.shutdown)
        yield


def _start_embedded(stack: ExitStack, cpus: int, options: dict) -> None:
    # Its sockets' paths must be short, which TMPDIR's may not be.
    folder = tempfile.mkdtemp(prefix="recmill-ray-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    # With its support for clusters switched off, Ray listens on the loopback alone.
    stack.enter_context(patch.dict(os.environ, _EMBEDDED_ENVIRONMENT))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and usage statistics off, Ray's API server queries three clouds' metadata addresses.
    with patch.object(node.Node, "start_api_server"):
        ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder, **options)
