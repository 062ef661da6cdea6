"""recmill's scoring server, in a thread of the test's process."""

from contextlib import contextmanager

from tests.support.servers import server_thread
from trainer.config.sections.serving import ServeSpec
from trainer.server.app import ScoringService, make_app
from trainer.server.model_reloader import ModelReloader


@contextmanager
def model_server(project, model, ranker=None, **limits):
    """Serves version 1 of the registered model of that name, and of a ranker of its 30 best items. Yields the port."""
    first, second = (
        name and ModelReloader(f"models:/{name}/1", project.load().tracking_uri, None, 1) for name in (model, ranker)
    )
    with server_thread(make_app(ScoringService(first, ServeSpec(**limits), None, second, 30))) as port:
        yield port
