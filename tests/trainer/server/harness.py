"""Helpers for the tests that send requests to a server."""

from contextlib import contextmanager

from tests.support.servers import server_thread
from trainer.config.sections.serving import ServeSpec
from trainer.server.app import ScoringService, make_app
from trainer.server.model_reloader import ModelReloader
from trainer.tracking.connection import connected


@contextmanager
def serve_champion(project, token=None, **limits):
    """Serves the project's champion from a thread. Yields the port and the `ScoringService`."""
    reloader = ModelReloader("models:/test@champion", project.load().tracking_uri, None, 0.05)
    service = ScoringService(reloader, ServeSpec(**limits), token)
    with server_thread(make_app(service)) as port:
        yield port, service


def set_champion(project, version):
    with connected(project.load().tracking_uri) as client:
        client.set_registered_model_alias("test", "champion", version)


def without_times(rows):
    return [row | {"ts": None} for row in rows]
