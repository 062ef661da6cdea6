import pytest

from features.columns.days import Days
from tests.trainer.models.conftest import built_tasks, one_thread, store  # noqa: F401
from trainer.cluster.actors import started
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer
from trainer.cluster.session import connected
from trainer.jobs import train as job
from trainer.planning.start import StartOptions


@pytest.fixture(scope="package")
def embedded():
    with connected(None, 5):
        yield


@pytest.fixture(scope="package")
def servers(embedded):
    with started(EmbeddingServer, [{"num_cpus": 0}] * 3, 1) as running:
        yield running


@pytest.fixture
def on_servers(servers):
    """Trains in this process, on servers that are running already. Starting processes takes longer than training."""

    def train(project, *overrides, memories=(2**30, 2**30), end=None, **beginning):
        pipeline = project.load(f"train.hybrid.servers={len(memories)}", *overrides)
        crew = RayContext(servers[: len(memories)], memories)
        return job.train(pipeline, Days.parse(None, None, end), StartOptions(**beginning), crew=crew)

    return train
