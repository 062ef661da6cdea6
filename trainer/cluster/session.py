"""The connection to Ray: to a cluster by its address, or to one of this machine alone, which ends with the job."""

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

_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """A program that has started Ray itself keeps that one. The embedded one claims `cpus`, whatever there are."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray takes it over for good
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        quietly = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            if address:
                ray.init(address, **quietly)
            else:
                _embed(stack, cpus, quietly)
        except (ConnectionError, OSError, ValueError, RuntimeError) as error:
            ray.shutdown()
            what = (
                f"train.ray.address: cannot join Ray at {address.partition('?')[0]}" if address else "Cannot start Ray"
            )
            raise RecmillError(f"{what}: {str(error).strip().splitlines()[0]}") from None
        stack.callback(ray.shutdown)
        yield


def _embed(stack: ExitStack, cpus: int, options: dict) -> None:
    # Its sockets' paths must be short, which TMPDIR's may not be.
    folder = tempfile.mkdtemp(prefix="recmill-ray-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    # Without clusters, Ray listens on the loopback alone.
    stack.enter_context(patch.dict(os.environ, _LOCAL))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and usage statistics off, that process asks three clouds' metadata addresses who they are.
    with patch.object(node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            _temp_dir=folder,
            **options,
        )
