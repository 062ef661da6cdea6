"""Starts a job's servers and trainers on Ray, and starts them all again from the last checkpoint when one is lost."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from features.runtime.console import console, plural, warn
from features.runtime.errors import JobStopped, RecmillError
from features.store.store import Store
from trainer.checkpoint.records import CheckpointRecords
from trainer.cluster.actors import Lost, placed, require_alive, started
from trainer.cluster.context import RayContext
from trainer.cluster.server import EmbeddingServer
from trainer.cluster.session import connected
from trainer.cluster.trainer_actor import TrainerActor, Work
from trainer.config.pipeline import Pipeline
from trainer.config.sections.train import TrainSpec
from trainer.distributed.failures import GRACE_SECONDS, RankLost, RankOutcome
from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.sigterm import on_sigterm
from trainer.planning.start import StartOptions
from trainer.tracking.registry import Registry
from trainer.tracking.run import end_run

POLL_SECONDS = 0.2


def on_ray(
    pipeline: Pipeline,
    count: int,
    start_options: StartOptions,
    train: Callable[[StartOptions, Rendezvous, RayContext], Any],
) -> dict[str, Any]:
    """Gives the first rank's result."""
    settings, records = pipeline.train, CheckpointRecords.of(Store(pipeline.data.store), pipeline.data.name)
    spec, before, restarts = settings.ray_spec, max(records.numbers(), default=0), 0
    of_servers = settings.hybrid.servers * settings.hybrid.cpus if settings.hybrid else 0
    cpus = spec.cpus or (1 if spec.address else max(1, (torch.get_num_threads() - of_servers) // count))
    with connected(spec.address, count * cpus + of_servers + (settings.readers.most if settings.readers else 0)):
        while True:
            attempt = _Attempt(settings, count, cpus)
            try:
                with on_sigterm(attempt.ask_to_stop):
                    return attempt.run(partial(train, start_options)) | {"restarts": restarts}
            except KeyboardInterrupt:
                end_run(Registry(pipeline), attempt.run_id, "KILLED", "It was interrupted.")
                raise
            except JobStopped as stopped:
                end_run(Registry(pipeline), attempt.run_id, "KILLED", str(stopped))
                raise
            except Lost as lost:
                end_run(Registry(pipeline), attempt.run_id, "FAILED", f"{lost} was lost.")
                if attempt.asked_to_stop:
                    raise JobStopped(f"Stopped by SIGTERM. {lost} was lost, so the last checkpoint stands.") from None
                if (restarts := restarts + 1) > spec.restarts:
                    raise RecmillError(
                        f"{lost} was lost, perhaps for want of memory, and train.ray.restarts ({spec.restarts}) allows "
                        "no more new starts. The last checkpoint stands, and recmill train goes on from there."
                    ) from None
                warn(f"{str(lost).lower()} was lost. Starting again ({restarts} of up to {spec.restarts} times).")
            # Once the job has a checkpoint of its own, --restart and the like have had their effect. But an MLPerf run
            # is one piece.
            if (newest := records.newest()) and newest.number > before:
                anew = bool(settings.mlperf)
                start_options = replace(
                    start_options, restart=anew, rewind=False, init_from=None, fresh_optimizer=False
                )
                start_options = replace(start_options, rows_done=0 if anew else newest.job_rows)


class _Attempt:
    def __init__(self, settings: TrainSpec, count: int, cpus: int) -> None:
        self.settings, self.count, self.cpus = settings, count, cpus
        self.asked_to_stop = self._running = False
        self.run_id: str | None = None

    def ask_to_stop(self) -> None:
        self.asked_to_stop = True
        if not self._running:
            raise JobStopped("Stopped by SIGTERM, before training. The last checkpoint stands.")

    def run(self, work: Work) -> dict[str, Any]:
        with ExitStack() as stack:
            servers, trainers = self._start(stack)
            names = [*(f"Server {n}" for n in range(len(servers))), *(f"Trainer {n}" for n in range(self.count))]
            hybrid, wait = self.settings.hybrid, self.settings.ray_spec.wait_minutes * 60
            places = placed([actor.machine.remote() for actor in (*servers, *trainers)], names, wait)
            of_servers, of_trainers = places[: len(servers)], places[len(servers) :]
            sharing = Counter([*(machine for machine, _ in of_servers), *of_trainers])
            shares = [memory // sharing[machine] for machine, memory in of_servers]
            ray_context = RayContext(servers, (hybrid.memories if hybrid else None) or shares)
            (address,) = placed([trainers[0].listen.remote()], ["Trainer 0"], wait)
            self._running = True
            runs = [
                own.run.remote(
                    work, replace(address, rank=rank, count=self.count), sharing[machine], ray_context, trainers
                )
                for rank, (own, machine) in enumerate(zip(trainers, of_trainers, strict=True))
            ]
            outcomes = self._follow(runs, trainers[0])
            failures = {rank: outcome.error for rank, outcome in outcomes.items() if outcome.died or outcome.error}
            if 0 in outcomes and 0 not in failures:  # whoever has been lost since, the work is done
                return dict(outcomes[0].result)
            require_alive([server.machine.remote() for server in servers], names)
            rank, error = min(failures.items(), key=lambda failure: isinstance(failure[1], RankLost))
            if isinstance(error, RankLost):
                raise Lost("A trainer")
            raise error or Lost(f"Trainer {rank}")

    def _start(self, stack: ExitStack) -> tuple[list[Any], list[Any]]:
        hybrid, device, embedded = self.settings.hybrid, self.settings.device, not self.settings.ray_spec.address
        there = int(ray.cluster_resources().get("GPU", 0))
        gpus = int(device == "cuda" or (device == "auto" and there > 0))
        if embedded and gpus * self.count > there:
            raise RecmillError(f"On cuda, {plural(self.count, 'GPU')} would be needed, and Ray finds {there}.")
        threads, memories = (hybrid.cpus, hybrid.memories or [0] * hybrid.servers) if hybrid else (0, [])
        of_servers = [{"num_cpus": threads, "memory": int(own) if own and not embedded else None} for own in memories]
        of_trainers = [{"num_cpus": self.cpus, "num_gpus": gpus, "max_concurrency": 4}] * self.count
        environment = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        terminal = {"force_terminal": console.is_terminal, "width": console.width, "color_system": console.color_system}
        return (
            stack.enter_context(started(EmbeddingServer, of_servers, threads)),
            stack.enter_context(started(TrainerActor, of_trainers, self.cpus, environment, terminal)),
        )

    def _follow(self, runs: list[Any], first: Any) -> dict[int, Any]:
        """In the order in which ranks end, each one's result and error, or None if it died."""
        outcomes, deadline, told = dict[int, Any](), math.inf, False
        while (left := [run for rank, run in enumerate(runs) if rank not in outcomes]) and time.monotonic() < deadline:
            for run in ray.wait(left, timeout=POLL_SECONDS)[0]:
                try:
                    outcome = outcomes[runs.index(run)] = ray.get(run)
                except RayError:
                    outcome = outcomes[runs.index(run)] = RankOutcome(died=True)
                if outcome.may_block_others:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            with suppress(RayError):
                printed, self.run_id = ray.get(first.news.remote())
                console.file.write(printed * (not console.quiet))
                console.file.flush()
                if self.asked_to_stop and not told and not (told := ray.get(first.stop.remote())) and 0 not in outcomes:
                    raise JobStopped("Stopped by SIGTERM, outside of training. The last checkpoint stands.")
        return outcomes
