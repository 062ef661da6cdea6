"""Whole commands on several ranks, and what happens when they are killed."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.commands import recmill_command
from tests.support.simulated.shop import DAY_ROWS
from trainer.tracking.connection import connected

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SGD = ["train.dense_optimizer={type: sgd, lr: 0.1}", "train.sharding=row_wise"]
LONG = [
    "train.epochs=4",
    "train.batch_size=32",
    "train.checkpoint.every_steps=50",
    "train.schedule={type: cosine, steps: 600}",
]


def options(*overrides):
    return [f"--set={override}" for override in overrides]


def last_run(project):
    with connected(project.load().tracking_uri) as client:
        return client.search_runs([client.get_experiment_by_name("test").experiment_id])[0]


def under_way(project, *overrides):
    """Two ranks, just after a checkpoint more."""
    command = [sys.executable, "-P", "-m", "recmill", "train", project.path, "--nproc=2", *options(*overrides)]
    job, before = subprocess.Popen(command, stderr=subprocess.PIPE, text=True), numbers(project)
    while numbers(project) <= before:
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.02)
    launcher = psutil.Process(job.pid)
    children = launcher.children()
    return job, [each for each in launcher.children(recursive=True) if each not in children]


def numbers(project):
    return {path.name for path in project.folder.glob("store/checkpoints/test/_checkpoint-*")}


def assert_ended(processes):
    _, alive = psutil.wait_procs(processes, 60)
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process


def test_a_job_that_is_killed_in_three_ways_ends_with_the_weights_of_an_unbroken_one(shop):
    settings = [
        *LONG,
        "train.tables={user: {sharding: row_wise}, items: {sharding: replicated}, tags: {sharding: column_wise}}",
    ]
    shop.train(*settings, "name=whole", nproc=2)

    job, ranks = under_way(shop, *settings)
    job.kill()
    assert_ended(ranks)

    job, ranks = under_way(shop, *settings)
    ranks[0].kill()
    assert job.wait(60) == 2
    assert "was killed by SIGKILL" in (said := job.stderr.read())
    assert "Traceback" not in said
    assert_ended(ranks)
    assert last_run(shop).info.status == "FAILED"

    job, ranks = under_way(shop, *settings)
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert f"Stopped by SIGTERM at step {checkpoint_records(shop)[-1]['steps']}" in job.stderr.read()

    assert 0 < shop.train(*settings, nproc=2)["trained_rows"] < 10 * DAY_ROWS
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    with connected(shop.load().tracking_uri) as client:
        runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert [(run.info.status, run.data.tags["recmill.resumed"]) for run in runs] == [("FINISHED", "3")]


def test_a_job_saved_on_two_ranks_and_resumed_on_three_sees_every_row_once(shop):
    settings = [*SGD, "train.shuffle=true", "train.batch_size=20", "train.checkpoint.every_steps=30"]
    shop.train(*settings, "name=whole")
    job, ranks = under_way(shop, *settings)
    job.kill()
    assert_ended(ranks)
    saved = checkpoint_records(shop)[-1]
    assert shop.train(*settings, nproc=3)["trained_rows"] == 3 * DAY_ROWS - 20 * saved["steps"] > 0
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"), 1e-4)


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
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        environment = (
            os.environ
            | meeting
            | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "FAULT": fault, "OMP_NUM_THREADS": "1"}
        )
        command, ranks = [sys.executable, "-m", "tests.support.faults.failing_rank", "train", shop.path], []
        for rank in range(2):
            ranks.append(
                subprocess.Popen(
                    command, cwd=ROOT, env=environment | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True
                )
            )
            stack.callback(ranks[-1].kill)
        failing, other = ranks[int(fault[0])], ranks[1 - int(fault[0])]
        while failing.poll() is None and psutil.Process(failing.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.1)
        assert other.wait(60) == 2
        assert f"Error: {cause}" in other.stderr.read()
    assert last_run(shop).info.status == "FAILED"
    assert cause in last_run(shop).data.tags["recmill.error"]


def in_a_network_of_its_own(script, *arguments):
    """torchrun listens on every address, so it is given a network that has only loopback."""
    wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [*wrapper, f"ip link set lo up && {script}", "sh", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_torchrun_on_two_nodes(shop):
    one = shop.train(*SGD, "name=one")
    node = 'torchrun --nnodes 2 --node-rank {} --master-addr 127.0.0.1 -m recmill train "$@" --json'
    done = in_a_network_of_its_own(f"{{ {node.format(1)} & {node.format(0)} && wait $!; }}", shop.path, *options(*SGD))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"] == pytest.approx(one["metrics"], abs=1e-4)
    assert last_run(shop).data.params["train.ranks"] == "2"


def test_ranks_as_tasks_of_spark(shop):
    one = shop.train(*SGD, "name=one")
    done = in_a_network_of_its_own(
        'recmill train "$@" --spark --master "local[2]" --nproc 2 --json', shop.path, *options(*SGD)
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"] == pytest.approx(one["metrics"], abs=1e-4)
    assert last_run(shop).data.params["train.ranks"] == "2"


def test_eval_prints_its_figures(shop):
    auc = shop.train()["metrics"]["auc"]
    done = recmill_command("eval", shop.path, "--version", "1", "--set", "metrics={group_by: user, slices: click}")
    assert f"1,503 rows auc {auc:.4f}" in " ".join(done.stdout.replace("─", "").split()), done.stderr
    assert "gauc" in done.stdout
