import pytest

from features.columns.days import Days
from trainer.cluster.actors import started
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer
from trainer.cluster.session import connected
from trainer.jobs import train as job
from trainer.planning.start import StartOptions


@pytest.fixture(scope="package")
def embedded():
    """A Ray cluster of this machine alone."""
    with connected(None, 5):
        yield


@pytest.fixture(scope="package")
def servers(embedded):
    """Three embedding servers."""
    with started(EmbeddingServer, [{"num_cpus": 0}] * 3, 1) as actors:
        yield actors


@pytest.fixture
def on_servers(servers):
    """A function that trains in this process, on the running servers. Starting them takes longer than training."""

    def train(project, *overrides, memories=(2**30, 2**30), end=None, **start_options):
        pipeline = project.load(f"train.hybrid.servers={len(memories)}", *overrides)
        ray_context = RayContext(servers[: len(memories)], memories)
        return job.train(pipeline, Days.parse(None, None, end), StartOptions(**start_options), None, ray_context)

    return train
