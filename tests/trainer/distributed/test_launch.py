"""Whole commands on several ranks, under each launcher, and what happens when they are killed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.distributed import (
    assert_ended,
    checkpoint_names,
    fit_distributed,
    mlflow_runs,
    set_options,
    start_training,
)
from tests.support.simulated.shop import DAY_ROWS

pytestmark = pytest.mark.slow
SGD = ["train.dense_optimizer={type: sgd, lr: 0.1}", "train.sharding=row_wise"]
LONG = [
    "train.epochs=4",
    "train.batch_size=32",
    "train.checkpoint.every_steps=50",
    "train.schedule={type: cosine, steps: 600}",
]


def start_two_ranks(project, overrides):
    """Returns the job and its ranks' processes, just after it has written a checkpoint."""
    before = checkpoint_names(project)
    job = start_training(project, overrides, "--nproc=2")
    while checkpoint_names(project) <= before:
        assert job.poll() is None, job.stderr
        time.sleep(0.02)
    launcher = psutil.Process(job.pid)
    return job, [rank for fork_server in launcher.children() for rank in fork_server.children()]


def test_a_job_that_is_killed_in_three_ways_ends_with_the_weights_of_an_unbroken_one(shop):
    settings = [
        *LONG,
        "train.tables={user: {sharding: row_wise}, items: {sharding: replicated}, tags: {sharding: column_wise}}",
    ]
    fit_distributed(shop, *settings, "name=whole", nproc=2)

    job, ranks = start_two_ranks(shop, settings)
    job.kill()
    assert_ended(ranks)

    job, ranks = start_two_ranks(shop, settings)
    ranks[0].kill()
    assert job.wait(60) == 2
    assert "was killed by SIGKILL" in job.stderr
    assert "Traceback" not in job.stderr
    assert_ended(ranks)
    assert mlflow_runs(shop)[0].info.status == "FAILED"

    job, ranks = start_two_ranks(shop, settings)
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert f"Stopped by SIGTERM at step {checkpoint_records(shop)[-1]['steps']}" in job.stderr

    assert 0 < shop.train(*settings, nproc=2)["trained_rows"] < 10 * DAY_ROWS
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert [(run.info.status, run.data.tags["recmill.resumed"]) for run in mlflow_runs(shop)] == [("FINISHED", "3")]


def test_a_job_saved_on_two_ranks_and_resumed_on_three_sees_every_row_once(shop):
    settings = [*SGD, "train.shuffle=true", "train.batch_size=20", "train.checkpoint.every_steps=30"]
    shop.fit(*settings, "name=whole")
    job, ranks = start_two_ranks(shop, settings)
    job.kill()
    assert_ended(ranks)
    saved = checkpoint_records(shop)[-1]
    assert fit_distributed(shop, *settings, nproc=3)["trained_rows"] == 3 * DAY_ROWS - 20 * saved["steps"] > 0
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"), 1e-4)


def run_in_private_network(script, *arguments):
    """torchrun, which Spark starts, listens on every address, so it is given a network that has only loopback."""
    wrapper = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [*wrapper, f"ip link set lo up && {script}", "sh", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_ranks_as_tasks_of_spark(shop):
    one_rank = shop.fit(*SGD, "name=one")
    completed = run_in_private_network(
        'recmill train "$@" --spark --master "local[2]" --nproc 2 --json', shop.path, *set_options(SGD)
    )
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout)["metrics"] == pytest.approx(one_rank["metrics"], abs=1e-4)
    assert mlflow_runs(shop)[0].data.params["train.ranks"] == "2"
