"""`recmill train` on Ray, and what happens when its processes are killed."""

import json
import signal
import time

import psutil
import pyarrow.parquet as pq
import pytest
import ray

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.distributed import assert_ended, checkpoint_names, mlflow_runs, start_training
from tests.support.models import assert_scores_alike, registered_model
from tests.support.project import DAY4
from tests.support.simulated.shop import DAY_ROWS

pytestmark = pytest.mark.slow
LONG = ["train.epochs=2", "train.batch_size=16", "train.checkpoint.every_steps=50"]


def actors_after_checkpoint(project, job, parent, kind, excluded=()):
    """Waits for new actors of this kind among a process's descendants, and then for a checkpoint. Returns them."""
    before = None
    while before is None or checkpoint_names(project) <= before:
        assert job.poll() is None, job.stderr
        actors = [actor for actor in actors_of(parent, kind) if actor not in excluded]
        if actors and before is None:
            before = checkpoint_names(project)
        time.sleep(0.05)
    return actors


def actors_of(parent, kind):
    return [process for process in parent.children(recursive=True) if title(process).startswith(f"ray::{kind}")]


def title(process):
    try:
        return "".join(process.cmdline()[:1])
    except psutil.Error:
        return ""


def test_after_losing_a_server_and_a_trainer_it_ends_with_the_weights_of_an_unbroken_job(shop, fit_on_servers):
    fit_on_servers(shop, *LONG, "name=whole")
    job = start_training(shop, [*LONG, "train.hybrid.servers=2"], "--restart", "--json")
    parent = psutil.Process(job.pid)
    actors_after_checkpoint(shop, job, parent, "EmbeddingServer")[0].kill()
    trainer = actors_after_checkpoint(shop, job, parent, "Trainer", excluded=actors_of(parent, "Trainer"))[0]
    descendants = parent.children(recursive=True)
    trainer.kill()

    stdout, stderr = job.communicate(timeout=600)
    assert job.returncode == 0 and "Traceback" not in stderr, stderr
    assert "was lost. Starting again (1 of" in stderr and "trainer 0 was lost. Starting again (2 of up to 3" in stderr
    assert stderr.count("Continuing from checkpoint") == 2
    result = json.loads(stdout)
    assert (result["restarts"], result["trained_rows"], result["usage"]["staleness_max"]) == (2, 6 * DAY_ROWS, 8)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert_ended(descendants)


def test_two_trainers_on_one_server_learn_every_row_once_and_export_the_model_that_they_scored(shop, embedded_ray):
    """The order in which the trainers' gradients arrive is not fixed, so no other job has the very same weights."""
    address = ray.get_runtime_context().gcs_address
    alone = shop.fit("name=one")
    hybrid = "train.hybrid={servers: 1, staleness: 2, memory: 100MB}"
    result = shop.train(hybrid, f"train.ray={{address: '{address}', restarts: 0}}", nproc=2)

    assert (result["trained_rows"], result["eval_rows"]) == (3 * DAY_ROWS, DAY_ROWS)
    assert result["usage"]["staleness_max"] == 2 and mlflow_runs(shop)[0].data.params["train.ranks"] == "2"
    assert 0.8 < result["metrics"]["auc"] == pytest.approx(alone["metrics"]["auc"], abs=0.03)
    assert checkpoint_records(shop)[-1]["steps"] == checkpoint_records(shop, "one")[-1]["steps"]
    tensors, expected = read_checkpoint(shop), read_checkpoint(shop, "one")
    for name in ("table-user/keys", "table-user/updated"):
        assert tensors[name].equal(expected[name])
    assert (tensors["table-user/momentum1"] > 0).any(1).equal((expected["table-user/momentum1"] > 0).any(1))
    served = registered_model(shop, result).predict(pq.read_table(shop.folder / f"events/{DAY4}"))
    assert_scores_alike(served, shop.holdout_scores(result).sort_by("__row_id"))


@pytest.mark.lengthy
def test_two_trainers_with_readers_join_a_cluster_and_stop_when_asked(shop, embedded_ray):
    """The cluster is the tests' own Ray."""
    address, parent = ray.get_runtime_context().gcs_address, psutil.Process()
    settings = [*LONG, f"train.ray={{address: '{address}', restarts: 0}}", "train.readers={most: 2}"]
    settings += ["train.hybrid={servers: 1, staleness: 4, memory: 100MB}"]
    job = start_training(shop, settings, "--nproc=2")
    actors_after_checkpoint(shop, job, parent, "Trainer")
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert f"Stopped by SIGTERM at step {checkpoint_records(shop)[-1]['steps']}" in job.stderr

    job = start_training(shop, settings, "--nproc=2")
    actors_after_checkpoint(shop, job, parent, "Trainer")[1].kill()
    assert job.wait(120) == 2
    assert "train.ray.restarts (0) allows no more new starts" in job.stderr and "Traceback" not in job.stderr
    assert mlflow_runs(shop)[0].info.status == "FAILED"

    saved, result = checkpoint_records(shop)[-1], shop.train(*settings, nproc=2)
    done = 3 * DAY_ROWS * saved["progress"]["epoch"] + saved["progress"]["position"]
    assert result["trained_rows"] == 6 * DAY_ROWS - done > 0
    assert result["metrics"]["auc"] > 0.75 and result["usage"]["staleness_max"] == 4


def test_a_server_that_ray_has_no_room_for_is_named(shop, embedded_ray):
    with pytest.raises(RecmillError, match="Server 0 has not started after 0.6 s. Ray has .* free"):
        shop.train("train.hybrid.cpus=1000", "train.ray.wait_minutes=0.01")
