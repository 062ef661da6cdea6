"""One Ray and one set of servers for all of these tests, as starting them takes longer than training."""

import pytest

from tests.support.distributed import fit_distributed
from trainer.cluster.actors import start_actors
from trainer.cluster.connection import connect_to_ray
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer


@pytest.fixture(scope="package")
def embedded_ray():
    """A Ray cluster of this machine alone."""
    with connect_to_ray(None, 5):
        yield


@pytest.fixture(scope="package")
def servers(embedded_ray):
    """Three embedding servers."""
    with start_actors(EmbeddingServer, [{"num_cpus": 0}] * 3, 1) as actors:
        yield actors


@pytest.fixture
def fit_on_servers(servers):
    """A function that does what `Project.fit` does, on as many of the running servers as it is given `memories`."""

    def fit(project, *overrides, memories=(2**30, 2**30), end=None):
        context = RayContext(servers[: len(memories)], memories)
        return fit_distributed(
            project, f"train.hybrid.servers={len(memories)}", *overrides, ray_context=context, end=end
        )

    return fit
