"""The HTTP routes, their limits and their Prometheus metrics."""

import asyncio
import hmac
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from importlib.metadata import version as installed
from typing import Any

import prometheus_client as prometheus
import torch
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic_core import to_json

from features.runtime.redaction import redact
from trainer.config.sections.retrieval import CANDIDATES
from trainer.config.sections.serving import ServeSpec
from trainer.server import schemas
from trainer.server.bodies import BodyReader
from trainer.server.model_reloader import ModelReloader
from trainer.server.recommending import recommend_request
from trainer.server.requests import Refusal, score_request
from trainer.serving.recommender import Recommender

SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Service(Collector):
    """One thread scores, as Python runs one at a time. The event loop stays free to turn requests away."""

    def __init__(
        self,
        follower: ModelReloader,
        limits: ServeSpec,
        token: str | None,
        ranker: ModelReloader | None = None,
        candidates: int = CANDIDATES,
    ) -> None:
        self.ranker, self.candidates, self.bodies = ranker, candidates, BodyReader(limits)
        self.follower, self.limits, self.token, self.under_way = follower, limits, token, 0
        # For a request's few rows, waking torch's other threads costs more than they save.
        self.thread = ThreadPoolExecutor(1, "scoring", torch.set_num_threads, (1,))
        self.registry = registry = prometheus.CollectorRegistry()
        answers = prometheus.Counter(
            "recmill_requests", "Requests to /predict and /recommend.", ["status"], registry=registry
        )
        self.answers = cache(answers.labels)
        self.rows = prometheus.Counter("recmill_rows", "Rows and candidates scored.", registry=registry)
        self.seconds = prometheus.Histogram(
            "recmill_request_seconds", "Time to answer with scores.", buckets=SECONDS, registry=registry
        )
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

    async def predict(self, request: Request) -> Response:
        """Scores `rows`, or `candidates` in one `context`."""
        return await self._answer(request, self._score)

    async def recommend(self, request: Request) -> Response:
        """The best `k` items for the user in `context`. It takes a retrieval model."""
        return await self._answer(request, self._recommend)

    async def _answer(self, request: Request, work: Callable[[bytes], bytes]) -> Response:
        began, status = time.monotonic(), 500
        try:
            self._authorise(request)
            body = await self.bodies.read(request)
            if self.under_way >= self.limits.max_requests:
                raise Refusal(429, f"{self.under_way} requests are under way (serve.max_requests). Try again soon.")
            self.under_way += 1
            try:
                content = await asyncio.get_running_loop().run_in_executor(
                    self.thread, self._in_time, work, body, time.monotonic()
                )
            finally:
                self.under_way -= 1
            status = 200
            self.seconds.observe(time.monotonic() - began)
            return Response(content, media_type="application/json")
        except Refusal as refusal:
            status = refusal.status
            return _refused(refusal)
        finally:
            self.answers(status).inc()

    async def health(self) -> schemas.Health:
        """Needs no token."""
        served, problem = self.follower.current, self._problem()
        retrieval: dict[str, Any] = {"ranker": redact(self.ranker.current.uri)} if self.ranker else {}
        if isinstance(served.scorer, Recommender):
            retrieval |= {"items": len(served.scorer.items), "context_needs": served.scorer.user_needs()}
        delta, needs = served.scorer.delta, served.scorer.inputs.needs()
        fresh: dict[str, Any] = {"delta": delta[0].number, "learnt_until": delta[1].event_time} if delta else {}
        return schemas.Health(
            status="behind" if problem else "ok",
            problem=problem and redact(problem),
            model=redact(served.uri),
            version=served.version,
            precision=served.scorer.record.precision,
            state=served.state,
            tasks=list(served.scorer.tasks.outputs),
            needs=needs,
            accepts=sorted(served.scorer.inputs.optional.difference(needs)),
            **retrieval,
            **fresh,
        )

    def _problem(self) -> str | None:
        return self.follower.problem or (self.ranker.problem if self.ranker else None)

    async def metrics(self, request: Request) -> Response:
        """In Prometheus's text format."""
        try:
            self._authorise(request)
        except Refusal as refusal:
            return _refused(refusal)
        return Response(prometheus.generate_latest(self.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        follower, served = self.follower, self.follower.current
        model = GaugeMetricFamily("recmill_model_info", "The model being served.", labels=["version", "state"])
        model.add_metric([str(served.version or ""), served.state], 1)
        yield model
        if delta := served.scorer.delta:
            yield GaugeMetricFamily("recmill_model_delta", "The number of the last delta applied.", delta[0].number)
            yield GaugeMetricFamily(
                "recmill_model_learnt_until_seconds",
                "The event time that it has reached.",
                delta[1].event_time.timestamp(),
            )
        for name, counts in (
            ("recmill_ids", served.scorer.ids.all),
            ("recmill_unknown_ids", served.scorer.ids.unknown),
        ):
            family = CounterMetricFamily(
                name, "Of each ZCH feature, since this version was loaded.", labels=["feature"]
            )
            for feature, count in counts.items():
                family.add_metric([feature], count)
            yield family
        yield GaugeMetricFamily("recmill_model_behind", "1 while a newer one cannot be had.", bool(self._problem()))
        yield CounterMetricFamily("recmill_model_failures", "Failed attempts to follow or load one.", follower.failures)
        yield GaugeMetricFamily("recmill_requests_under_way", "Waiting or being scored.", self.under_way)

    def _authorise(self, request: Request) -> None:
        if self.token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode("latin-1"), self.token.encode()
            ):
                raise Refusal(401, "Send the server's token, as the header Authorization: Bearer TOKEN.")

    def _in_time(self, work: Callable[[bytes], bytes], body: bytes, queued: float) -> bytes:
        if time.monotonic() > queued + self.limits.timeout_seconds:
            raise Refusal(503, "The server is overloaded: this request waited too long (serve.timeout_seconds).")
        with self.follower.turn, self.ranker.turn if self.ranker else nullcontext():
            return work(body)

    def _recommend(self, body: bytes) -> bytes:
        served, ranker = self.follower.current, self.ranker.current if self.ranker else None
        items, scores, ranked = recommend_request(
            served.scorer, ranker.scorer if ranker else None, self.candidates, body, self.limits
        )
        self.rows.inc(len(items))
        ranked_by = redact(ranker.uri) if ranker and ranked else None
        return to_json({"items": items, "scores": scores, "version": served.version, "ranked_by": ranked_by})

    def _score(self, body: bytes) -> bytes:
        served = self.follower.current
        found = score_request(served.scorer, served.shortcut, body, self.limits)
        scores = {name: own.tolist() for name, own in found.items()}
        main, by_task = scores[served.scorer.tasks.main.name], {"tasks": scores} if len(scores) > 1 else {}
        self.rows.inc(len(main))
        delta = {"delta": served.scorer.delta[0].number} if served.scorer.delta else {}
        return to_json({"scores": main, **by_task, "version": served.version, **delta})


def _refused(refusal: Refusal) -> Response:
    return Response(to_json(refusal.content), refusal.status, HEADERS.get(refusal.status), "application/json")


def make_app(service: Service) -> FastAPI:
    silent: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
    app = FastAPI(title="recmill", version=installed("recmill"), redoc_url=None, telemetry=silent)
    guarded: dict[str, Any] = {"security": [{"token": []}]} if service.token else {}
    refusals: Any = {
        status: {"model": schemas.Problem, "description": text} for status, text in schemas.REFUSALS.items()
    }
    app.post("/predict", response_model=schemas.Scores, responses=refusals, openapi_extra=guarded)(service.predict)
    app.post("/recommend", response_model=schemas.Recommendations, responses=refusals, openapi_extra=guarded)(
        service.recommend
    )
    app.get("/health", response_model_exclude_unset=True)(service.health)
    app.get("/metrics", response_class=PlainTextResponse, openapi_extra=guarded)(service.metrics)
    # Added afterwards, as FastAPI would drop the example's nulls.
    for route, body in schemas.request_bodies(service.follower.current.scorer).items():
        app.openapi()["paths"][route]["post"] |= body
    if service.token:
        app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app
