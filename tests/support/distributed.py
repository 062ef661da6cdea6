"""Training on several ranks or on Ray, and watching such jobs from outside."""

from contextlib import suppress

import psutil
import pytest
import torch

from features.columns.days import Days
from tests.support.commands import start_recmill
from trainer.distributed.launch import run_local_ranks
from trainer.jobs.fit import ModelFitter, training_ranks
from trainer.planning.plan import plan_training
from trainer.planning.start import StartOptions
from trainer.tracking.connection import connected


def fit_distributed(project, *overrides, nproc=1, ray_context=None, end=None, set_up=lambda patch: None):
    """Does what `Project.fit` does, as `nproc` ranks or with Ray actors that are already running.

    Each rank first calls `set_up` with a monkeypatch.
    """
    pipeline = project.load(*overrides)
    days = Days.parse(None, None, end)

    def fit_rank(rendezvous=None):
        with pytest.MonkeyPatch.context() as patch, training_ranks(pipeline, rendezvous) as ranks:
            set_up(patch)
            plan = ranks.run_on_rank0(lambda: plan_training(pipeline, days, StartOptions(), None))
            return ModelFitter(plan, StartOptions(), ranks, ray_context).fit().as_json()

    return fit_rank() if nproc == 1 else run_local_ranks(nproc, fit_rank, torch.device("cpu"))


def set_options(overrides):
    """The overrides as options of a command."""
    return [f"--set={override}" for override in overrides]


def start_training(project, overrides, *options):
    """Starts `recmill train` in a forked process, which is returned."""
    return start_recmill("train", project.path, *options, *set_options(overrides))


def checkpoint_names(project):
    """The names of the records of the committed checkpoints. Unlike their contents, they can be read during a job."""
    return {path.name for path in project.folder.glob("store/checkpoints/test/_checkpoint-*")}


def mlflow_runs(project):
    """The project's runs, the newest first."""
    with connected(project.load().tracking_uri) as client:
        return client.search_runs([client.get_experiment_by_name("test").experiment_id])


def assert_ended(processes):
    _, alive = psutil.wait_procs(processes, 60)
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process
