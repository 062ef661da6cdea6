"""Runs the server until it is told to stop."""

import gc
from contextlib import suppress

import uvicorn

from features.runtime.console import say
from features.runtime.errors import RecmillError
from trainer.config.sections.retrieval import CANDIDATES
from trainer.config.sections.serving import ServeSpec
from trainer.server.address import bound_socket
from trainer.server.app import Service, make_app
from trainer.server.model_reloader import ModelReloader
from trainer.serving.devices import Devices
from trainer.serving.items import ranks_only
from trainer.serving.recommender import Recommender
from trainer.serving.reranking import Reranker

MOST_CONNECTIONS = 4096


def serve(
    uri: str,
    tracking_uri: str | None,
    devices: Devices | None,
    limits: ServeSpec,
    host: str,
    port: int,
    token: str | None,
    ranker_uri: str | None = None,
    candidates: int = CANDIDATES,
) -> None:
    with bound_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        # A full collection would stop every request while it walks the libraries' objects. Models come after.
        gc.freeze()
        follower = ModelReloader(uri, tracking_uri, devices, limits.poll_seconds, limits.deltas)
        model, ranker = follower.current.scorer, None
        if ranker_uri:
            if not isinstance(model, Recommender):
                raise RecmillError(f"--ranker orders what a model retrieves. {ranks_only(model.export)}")
            ranker = ModelReloader(ranker_uri, tracking_uri, None, limits.poll_seconds, limits.deltas)
            Reranker(ranker.current.scorer, model.items, None)  # raises if the two do not go together
        followers = list(filter(None, [follower, ranker]))
        config = uvicorn.Config(
            make_app(Service(follower, limits, token, ranker, candidates)),
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MOST_CONNECTIONS,
            timeout_keep_alive=75,  # longer than load balancers keep theirs, so that they close first
            timeout_graceful_shutdown=int(limits.timeout_seconds) + 1,
        )
        listener.listen(config.backlog)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        say(f"Serving {follower.current}, at {url}. Stop it with Ctrl-C.")
        route, needs = (
            ("recommend", model.user_needs()) if isinstance(model, Recommender) else ("predict", model.inputs.needs())
        )
        say(f"  POST {url}/{route} needs {', '.join(needs)}. See {url}/docs")
        if ranker:
            say(f"  {ranker.current.uri} orders its best {candidates}.")
        del model  # or it would stay in memory once another has taken its place
        for each in followers:
            each.start()
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
        for each in followers:
            each.stop()
