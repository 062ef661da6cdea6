"""The training job: continues from the last checkpoint, scores the holdout, exports and registers."""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from features.columns.times import Days, describe_days
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.store import Store
from trainer.checkpoint import restore
from trainer.checkpoint.records import Checkpoint, CheckpointRecords
from trainer.checkpoint.stored_maps import StoredMaps
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.pipeline import Pipeline
from trainer.data.holdout import TooEarly
from trainer.data.rows import StoredRows
from trainer.distributed.ranks import Ranks, Rendezvous, joined
from trainer.embeddings.buckets import plan_buckets
from trainer.embeddings.parameter_server import Holders, RankHolders
from trainer.embeddings.planning import TablePlan, check_settings, plan_tables, show_plan
from trainer.evaluation.scoring import ScoreFile
from trainer.gate.vetting import vet
from trainer.jobs.publish import Publisher
from trainer.loop.devices import choose_device, machine_of
from trainer.loop.metrics_logger import MetricsLogger, headline, show_selection
from trainer.loop.mlperf import MlperfTraining
from trainer.loop.mlperf_log import logger_class
from trainer.loop.optimizers import DenseOptimizers
from trainer.loop.plan import TrainingPlan, new_model, plan_training
from trainer.loop.start import StartOptions
from trainer.loop.timeline_learner import TimelineLearner
from trainer.loop.train_step import TrainStep
from trainer.loop.trainer import Trainer
from trainer.retrieval.learner import RetrievalLearner
from trainer.retrieval.next_item import NextItemLearner, NextItemTraining
from trainer.retrieval.training import RetrievalTraining
from trainer.tracking.description import settings_of
from trainer.tracking.registry import Registry
from trainer.tracking.run import Run, end_run

if TYPE_CHECKING:  # Ray is an extra
    from trainer.cluster.context import RayContext

KINDS: dict[tuple[bool, bool], tuple[Callable[..., TrainStep], type[Trainer]]] = {
    (False, False): (TrainStep, Trainer),
    (False, True): (TimelineLearner, Trainer),
    (True, False): (RetrievalLearner, RetrievalTraining),
    (True, True): (NextItemLearner, NextItemTraining),
}
"""By whether a model retrieves, and whether it reads timelines."""


def check_model(pipeline: Pipeline, device: torch.device | None = None) -> None:
    """Raises what training would about the model's options, its tasks, its optimizers and the device."""
    settings = pipeline.train
    if pipeline.retrieval:
        importlib.import_module("trainer.serving.index")  # now, and not once it has trained
    if settings.mlperf:
        logger_class()
    DenseOptimizers(new_model(pipeline), settings.dense_optimizer, settings.schedule)
    check_settings(pipeline.data, settings, (device or choose_device(settings.device)).type)


def train(
    pipeline: Pipeline,
    days: Days,
    beginning: StartOptions,
    rendezvous: Rendezvous | None = None,
    crew: "RayContext | None" = None,
) -> dict[str, Any]:
    """Every rank calls this, and gets the same result."""
    device = choose_device(pipeline.train.device)
    check_model(pipeline, device)

    def plan() -> TrainingPlan | None:
        try:
            return plan_training(pipeline, days, beginning, partial(vet, pipeline) if beginning.vetted else None)
        except TooEarly as reason:
            if not beginning.scheduled:
                raise
            say(f"There is nothing to train on yet. {reason}")
            return None

    with joined(device, rendezvous) as ranks, torch.random.fork_rng([]):
        if course := ranks.decide(plan):
            return _Job(course, beginning, ranks, crew).run()
    nothing = {"metrics": {"auc": None, "logloss": None}, "slices": {}, "export": {}, "days": [], "held": []}
    return nothing | {"trained_rows": 0, "eval_rows": 0, "run_id": None, "version": None}


class _Job:
    def __init__(self, course: TrainingPlan, beginning: StartOptions, ranks: Ranks, crew: "RayContext | None") -> None:
        self.crew = crew
        self.course, self.beginning, self.ranks, self.pipeline = course, beginning, ranks, course.pipeline
        self.store, self.publisher = Store(self.pipeline.data.store), Publisher(course)
        self.records = CheckpointRecords.of(self.store, self.pipeline.data.name)
        self.model, self.holdout = new_model(self.pipeline), course.holdout
        self.tracked: Run | None = None
        self.kinds = KINDS[self.pipeline.model.retrieves, bool(self.model.reading)]

    def run(self) -> dict[str, Any]:
        course, ranks = self.course, self.ranks
        if result := ranks.decide(lambda: self.publisher.registered_already(self.beginning.scheduled)):
            return result
        maps, plan = StoredMaps(self.pipeline.data, self.store, course.manifests), self._plan()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            run_id = ranks.decide(lambda: self._open_run(stack, plan))
            ranks.on_failure = partial(end_run, Registry(self.pipeline), run_id, "FAILED")
            if self.crew:
                self.crew.announce(run_id)
            learner = self._learner(plan, maps)
            label, retrieves = self.pipeline.tasks.main.label, self.pipeline.model.retrieves
            rows = StoredRows(self.store, course.manifests, self.pipeline.data, label, positives=retrieves)
            rows.expected = {
                each.day for own in (*(s.segments for s in course.stretches), self.holdout) for each in own
            }
            rows.readers = readers = self.crew.readers(learner.settings, ranks) if self.crew else None
            left = sum(
                rows.span(s.segments, self.pipeline.tasks.dues) * (s.epochs - s.epoch) - s.position
                for s in course.stretches
            )
            journal = MetricsLogger(self.tracked, left, learner.settings.batch_size * learner.settings.accumulate)
            writer = stack.enter_context(closing(CheckpointWriter(self.records, learner)))
            kind = MlperfTraining if learner.settings.mlperf else self.kinds[1]
            training = kind(course, learner, rows, maps, writer, journal)
            record = self._train(training) if course.stretches or not course.previous else course.previous

            with closing(ScoreFile(Path(folder, "holdout_scores.parquet"))) as file:
                scored = training.score(self.holdout, file if ranks.first else None)
            usage = learner.sharded.figures() | (readers.figures() if readers else {})
            health = (
                journal.speed
                | usage
                | learner.task_weights.figures()
                | {f"zch_occupancy/{name}": float((own.owners >= 0).mean()) for name, own in learner.maps.items()}
            )
            scored |= {"trained_rows": self.beginning.rows_done + journal.rows, "days": journal.days}
            scored |= training.findings | ({"usage": journal.speed | usage} if usage else {})
            scored |= {"selection": self.model.front.selection()} if self.model.front.gates else {}
            ranks.expects_beats = False
            return ranks.decide(lambda: self._publish(record, scored, health, file.path, writer))

    def _train(self, training: Trainer) -> Checkpoint:
        record, journal = training.run(), training.journal
        days = describe_days([segment.day for stretch in self.course.stretches for segment in stretch.segments])
        waited = (
            f" {journal.speed['data_wait_share']:.0%} of the time went to waiting for data." if journal.rows else ""
        )
        say(f"Trained on {plural(journal.rows, 'row')} of {days}, on {self.ranks.device}.{waited}")
        return record

    def _plan(self) -> TablePlan:
        """The first rank plans, since the others would wait for ever for a planner that failed on one of them."""
        ranks, machine, settings = self.ranks, machine_of(self.ranks), self.pipeline.train
        planner = (
            partial(plan_buckets, servers=self.crew.memories if self.crew else ()) if settings.held else plan_tables
        )
        plan = ranks.decide(lambda: planner(self.pipeline.data, self.model.table_dim, settings, machine))
        show_plan(plan, settings.table_files)
        return plan

    def _holders(self, plan: TablePlan) -> Holders | None:
        given = plan, self.model.table_dim, self.pipeline.train, self.ranks
        if self.crew and plan.servers:
            return self.crew.holders(*given)
        return RankHolders(*given) if self.pipeline.train.held else None

    def _open_run(self, stack: ExitStack, plan: TablePlan) -> str | None:
        settings = settings_of(self.pipeline, self.model.config.model_dump(), str(self.ranks.device), self.ranks.count)
        self.tracked = stack.enter_context(self.publisher.opened(settings, plan))
        return self.tracked.id

    def _learner(self, plan: TablePlan, maps: StoredMaps) -> TrainStep:
        course = self.course
        try:
            learner = self.kinds[0](self.pipeline, self.model, plan, self.ranks, self._holders(plan))
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and "allocate" not in str(error):
                raise
            raise RecmillError(
                f"The tables do not fit in the memory that is free on {self.ranks.device}. Set train.memory to that."
            ) from None
        day = max(filter(None, [course.record.mapped_on, *(s.segments[-1].day for s in course.stretches[:1])]))
        if previous := course.previous:
            where = f"at step {previous.steps}" if previous.progress else f"which was trained up to {previous.map_day}"
            say(f"Continuing from checkpoint {previous.number}, {where}.")
            restore.resume(learner, self.records.root / previous.folder, previous, maps.resized(previous, day))
        elif course.origin:
            folder, record = course.origin
            say(f"Fine-tuning from {folder}.")
            resized, with_optimizer = maps.resized(record, day), not self.beginning.fresh_optimizer
            restore.fine_tune(learner, folder, record, course.record.definition, resized, with_optimizer)
        if course.stretches and course.record.mapped_on:  # a table that starts afresh has no map yet
            unmapped = [name for name, own in learner.maps.items() if course.origin or not own.fingerprint]
            learner.move_to({name: maps.of(day, name) for name in unmapped})
        self.ranks.gather(None)  # the next checkpoint may remove the one that a slower rank is still reading
        return learner

    def _publish(
        self,
        record: Checkpoint,
        scored: dict[str, Any],
        health: dict[str, float],
        scores: Path,
        writer: CheckpointWriter,
    ) -> dict[str, Any]:
        pipeline, metrics = self.pipeline, scored["metrics"]
        if self.holdout:
            days = describe_days([segment.day for segment in self.holdout])
            say(f"Holdout of {plural(scored['eval_rows'], 'row')} of {days}: {headline(metrics)}.")
            for task in (task for task in pipeline.tasks if pipeline.tasks.named(task.lead, task) not in metrics):
                warn(
                    f"the holdout has no AUC, as label {task.label} does not take both 0 and 1 in it."
                    if task.loss.kind == "binary"
                    else f"no row of the holdout counts for {task.name}."
                )
        if selection := scored.get("selection"):
            show_selection(selection)
        if metrics and not pipeline.train.split:  # a checkpoint is never chosen by a split's test rows
            self.records.write_metrics(record, metrics)
            writer.prune()
        return self.publisher.publish(record, scored, health, scores)
