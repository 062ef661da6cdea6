"""`recmill train` on Ray, and what happens when its processes are killed."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
import ray

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.simulated.shop import DAY_ROWS
from tests.trainer.test_launching import assert_ended, last_run, numbers, options

pytestmark = pytest.mark.slow
LONG = ["train.epochs=2", "train.batch_size=16", "train.checkpoint.every_steps=50"]


def start(project, *arguments):
    command = [sys.executable, "-P", "-m", "recmill", "train", project.path, "--json", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def after_a_checkpoint(project, job, parent, kind, but=()):
    """The actors of this kind among a process's own, once a checkpoint more has been written by new ones."""
    before = None
    while before is None or numbers(project) <= before:
        assert job.poll() is None, job.stderr.read()
        family = [each for each in parent.children(recursive=True) if each not in but]
        found = [each for each in family if title(each).startswith(f"ray::{kind}")]
        before = numbers(project) if found and before is None else before
        time.sleep(0.05)
    return found


def title(process):
    try:
        return "".join(process.cmdline()[:1])
    except psutil.Error:
        return ""


def test_after_losing_a_server_and_a_trainer_it_ends_with_the_weights_of_an_unbroken_job(shop, on_servers):
    on_servers(shop, *LONG, "name=whole")
    job = start(shop, "--restart", *options(*LONG, "train.hybrid.servers=2"))
    parent = psutil.Process(job.pid)
    after_a_checkpoint(shop, job, parent, "EmbeddingServer")[0].kill()
    first = [each for each in parent.children(recursive=True) if title(each).startswith("ray::Trainer")]
    trainer, family = after_a_checkpoint(shop, job, parent, "Trainer", first)[0], parent.children(recursive=True)
    trainer.kill()

    printed, said = job.communicate(timeout=600)
    assert job.returncode == 0 and "Traceback" not in said, said
    assert "was lost. Starting again (1 of" in said and "trainer 0 was lost. Starting again (2 of up to 3" in said
    assert said.count("Continuing from checkpoint") == 2
    result = json.loads(printed)
    assert (result["restarts"], result["trained_rows"], result["usage"]["staleness_max"]) == (2, 6 * DAY_ROWS, 8)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert_ended(family)


@pytest.mark.lengthy
def test_two_trainers_with_readers_join_a_cluster_and_stop_when_asked(shop, embedded):
    """The cluster is the tests' own Ray."""
    address, parent = ray.get_runtime_context().gcs_address, psutil.Process()
    settings = [*LONG, f"train.ray={{address: '{address}', restarts: 0}}", "train.readers={most: 2}"]
    settings += ["train.hybrid={servers: 1, staleness: 4, memory: 100MB}"]
    job = start(shop, "--nproc=2", *options(*settings))
    after_a_checkpoint(shop, job, parent, "Trainer")
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert f"Stopped by SIGTERM at step {checkpoint_records(shop)[-1]['steps']}" in job.stderr.read()

    job = start(shop, "--nproc=2", *options(*settings))
    after_a_checkpoint(shop, job, parent, "Trainer")[1].kill()
    assert job.wait(120) == 2
    assert "train.ray.restarts (0) allows no more new starts" in (said := job.stderr.read()) and "Traceback" not in said
    assert last_run(shop).info.status == "FAILED"

    saved, result = checkpoint_records(shop)[-1], shop.train(*settings, nproc=2)
    done = 3 * DAY_ROWS * saved["progress"]["epoch"] + saved["progress"]["position"]
    assert result["trained_rows"] == 6 * DAY_ROWS - done > 0
    assert result["metrics"]["auc"] > 0.75 and result["usage"]["staleness_max"] == 4


def test_a_server_that_ray_has_no_room_for_is_named(shop, embedded):
    with pytest.raises(RecmillError, match="Server 0 has not started after 0.6 s. Ray has .* free"):
        shop.train("train.hybrid.cpus=1000", "train.ray.wait_minutes=0.01")
