"""What the other ranks do when one fails and no launcher is there to end them."""

import os
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import torch.distributed as dist

from tests.support.commands import start_recmill
from tests.support.distributed import mlflow_runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1:9:raise", "Rank 1 failed: ValueError: a fault that the test planted"),
        ("0:9:kill", "Another rank has died"),
        ("1:9:stop", "Rank 1 has not been heard from"),
    ],
)
def test_when_a_rank_fails_the_other_exits_with_the_cause_and_the_run_is_failed(shop, fault, cause):
    """No launcher watches these two, as between machines. They meet at a store like torchrun's, but on loopback."""
    failing_rank = int(fault[0])
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
        environment = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
            "FAULT": fault,
        }
        ranks = []
        for rank in ("0", "1"):
            process = start_recmill(
                "train", shop.path, module="tests.support.faults.failing_rank", env=environment | {"RANK": rank}
            )
            ranks.append(stack.enter_context(process))
        failing, other = ranks[failing_rank], ranks[1 - failing_rank]
        while failing.poll() is None and psutil.Process(failing.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.1)
        assert other.wait(60) == 2
        assert f"Error: {cause}" in other.stderr
    assert mlflow_runs(shop)[0].info.status == "FAILED"
    assert cause in mlflow_runs(shop)[0].data.tags["recmill.error"]
