"""Fitting: trains a model, writes its checkpoints and scores its holdout. It neither exports nor uses MLflow."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from features.columns.days import Days, describe_days
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.store import Store
from trainer.checkpoint import restore
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.checkpoint.stored_maps import StoredMaps
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.pipeline import Pipeline
from trainer.data.rows import StoredRows
from trainer.distributed.ranks import Ranks, Rendezvous, joined
from trainer.embeddings.buckets import plan_buckets
from trainer.embeddings.parameter_server import Holders, RankHolders
from trainer.embeddings.planning import TablePlan, check_settings, plan_tables, show_plan
from trainer.evaluation.scoring import ScoreFile
from trainer.loop.devices import choose_device, machine_of
from trainer.loop.metrics_logger import MetricsLogger, RunLog, headline, show_selection
from trainer.loop.mlperf import MlperfTraining
from trainer.loop.mlperf_log import logger_class
from trainer.loop.optimizers import DenseOptimizers
from trainer.loop.timeline_learner import TimelineLearner
from trainer.loop.train_step import TrainStep
from trainer.loop.trainer import Trainer
from trainer.planning.plan import TrainingPlan, new_model, plan_training
from trainer.planning.start import StartOptions
from trainer.retrieval.learner import RetrievalLearner
from trainer.retrieval.next_item import NextItemLearner, NextItemTraining
from trainer.retrieval.training import RetrievalTraining

if TYPE_CHECKING:  # Ray is an extra
    from trainer.cluster.context import RayContext

KINDS: dict[tuple[bool, bool], tuple[Callable[..., TrainStep], type[Trainer]]] = {
    (False, False): (TrainStep, Trainer),
    (False, True): (TimelineLearner, Trainer),
    (True, False): (RetrievalLearner, RetrievalTraining),
    (True, True): (NextItemLearner, NextItemTraining),
}


@dataclass(frozen=True)
class FitSetup:
    """What is settled before the first step."""

    plan: TrainingPlan
    table_plan: TablePlan
    model_options: dict[str, Any]
    """With the model's defaults filled in."""
    device: str
    world_size: int


@dataclass(frozen=True)
class FitResult:
    setup: FitSetup
    checkpoint: Checkpoint
    holdout: dict[str, Any]
    scores_file: Path | None
    """The parquet file with the holdout's scores, if one was asked for and the holdout has rows."""
    trained_rows: int
    days: list[dict[str, Any]]
    """Each training day's metrics, from just before the model trained on it."""
    diagnostics: dict[str, float]
    """Speed, use of servers and readers, task weights and ZCH occupancy."""
    extras: dict[str, Any]
    """What only some jobs report: `usage`, `selection` and `mlperf`."""

    def as_json(self) -> dict[str, Any]:
        """Returns what `recmill train --json` prints, without the keys that come of publishing."""
        return self.holdout | {"trained_rows": self.trained_rows, "days": self.days} | self.extras


def fit(
    pipeline: Pipeline,
    days: Days | None = None,
    start_options: StartOptions | None = None,
    scores_file: Path | None = None,
) -> FitResult:
    """Trains on the store's new rows, by default of all days and from the newest checkpoint.

    `publish` registers the result. So does a later `recmill train`, which trains nothing twice.
    """
    start_options = start_options or StartOptions()
    with training_ranks(pipeline) as ranks:
        plan = ranks.decide(lambda: plan_training(pipeline, days or Days(), start_options, None))
        return Fitter(plan, start_options, ranks).fit(scores_file=scores_file)


def check_model(pipeline: Pipeline, device: torch.device | None = None) -> None:
    """Raises what training would about the model's options, its tasks, its optimizers and the device."""
    settings = pipeline.train
    if pipeline.retrieval:
        importlib.import_module("trainer.serving.retrieval.faiss_index")  # now, and not once it has trained
    if settings.mlperf:
        logger_class()
    DenseOptimizers(new_model(pipeline), settings.dense_optimizer, settings.schedule)
    check_settings(pipeline.data, settings, (device or choose_device(settings.device)).type)


@contextmanager
def training_ranks(pipeline: Pipeline, rendezvous: Rendezvous | None = None) -> Iterator[Ranks]:
    """Checks the model and joins the other ranks. The caller's random state is restored afterwards."""
    device = choose_device(pipeline.train.device)
    check_model(pipeline, device)
    with joined(device, rendezvous) as ranks, torch.random.fork_rng([]):
        yield ranks


class Fitter:
    """Carries out a `TrainingPlan`. Every rank makes one, and makes the same calls."""

    def __init__(
        self, plan: TrainingPlan, start_options: StartOptions, ranks: Ranks, ray_context: "RayContext | None" = None
    ) -> None:
        self.plan = plan
        self.pipeline = plan.pipeline
        self.start_options = start_options
        self.ranks = ranks
        self.ray_context = ray_context
        self.store = Store(self.pipeline.data.store)
        self.records = CheckpointRecords.of(self.store, self.pipeline.data.name)
        self.maps = StoredMaps(self.pipeline.data, self.store, plan.manifests)
        self.model = new_model(self.pipeline)
        self.kinds = KINDS[self.pipeline.model.retrieves, bool(self.model.reading)]
        self.setup = FitSetup(plan, self._plan_tables(), self.model.config.model_dump(), str(ranks.device), ranks.count)

    def fit(self, run: RunLog | None = None, scores_file: Path | None = None) -> FitResult:
        """Trains, and scores the holdout. `run` is given the curves as training goes.

        Every rank gets the same metrics. Only the first writes `scores_file`.
        """
        plan, ranks, settings = self.plan, self.ranks, self.pipeline.train
        learner = self._learner(self.setup.table_plan, self.maps)
        label, retrieves = self.pipeline.tasks.main.label, self.pipeline.model.retrieves
        rows = StoredRows(self.store, plan.manifests, self.pipeline.data, label, positives=retrieves)
        rows.expected = {each.day for own in (*(s.segments for s in plan.stretches), plan.holdout) for each in own}
        rows.readers = readers = self.ray_context.readers(settings, ranks) if self.ray_context else None
        left = sum(
            rows.span(s.segments, self.pipeline.tasks.dues) * (s.epochs - s.epoch) - s.position for s in plan.stretches
        )
        journal = MetricsLogger(run, left, settings.batch_size * settings.accumulate)
        with closing(CheckpointWriter(self.records, learner)) as writer:
            kind = MlperfTraining if settings.mlperf else self.kinds[1]
            training = kind(plan, learner, rows, self.maps, writer, journal)
            checkpoint = self._train(training) if plan.stretches or not plan.previous else plan.previous
            file = ScoreFile(scores_file) if scores_file and ranks.first else None
            try:
                holdout = ranks.gather(training.score(plan.holdout, file))[0]
            finally:
                if file:
                    file.close()
            ranks.decide(lambda: self._record_holdout(checkpoint, holdout, writer))
        usage = learner.sharded.figures() | (readers.figures() if readers else {})
        occupancy = {f"zch_occupancy/{name}": float((own.owners >= 0).mean()) for name, own in learner.maps.items()}
        extras = training.findings | ({"usage": journal.speed | usage} if usage else {})
        if self.model.front.gates:
            extras["selection"] = self.model.front.selection()
            show_selection(extras["selection"])
        return FitResult(
            self.setup,
            checkpoint,
            holdout,
            scores_file if holdout["eval_rows"] else None,
            trained_rows=self.start_options.rows_done + journal.rows,
            days=journal.days,
            diagnostics=journal.speed | usage | learner.task_weights.figures() | occupancy,
            extras=extras,
        )

    def _train(self, training: Trainer) -> Checkpoint:
        record, journal = training.run(), training.journal
        days = describe_days([segment.day for stretch in self.plan.stretches for segment in stretch.segments])
        waited = (
            f" {journal.speed['data_wait_share']:.0%} of the time went to waiting for data." if journal.rows else ""
        )
        say(f"Trained on {plural(journal.rows, 'row')} of {days}, on {self.ranks.device}.{waited}")
        return record

    def _plan_tables(self) -> TablePlan:
        """The first rank plans, since the others would wait for ever for a planner that failed on one of them."""
        settings = self.pipeline.train
        machine = machine_of(self.ranks)
        memories = self.ray_context.memories if self.ray_context else ()
        planner = partial(plan_buckets, servers=memories) if settings.held else plan_tables
        table_plan = self.ranks.decide(lambda: planner(self.pipeline.data, self.model.table_dim, settings, machine))
        show_plan(table_plan, settings.table_files)
        return table_plan

    def _holders(self) -> Holders | None:
        """Returns what holds the tables, if they are on servers or in files."""
        table_plan, settings = self.setup.table_plan, self.pipeline.train
        if self.ray_context and table_plan.servers:
            return self.ray_context.holders(table_plan, self.model.table_dim, settings, self.ranks)
        return RankHolders(table_plan, self.model.table_dim, settings, self.ranks) if settings.held else None

    def _learner(self, plan: TablePlan, maps: StoredMaps) -> TrainStep:
        course = self.plan
        try:
            learner = self.kinds[0](self.pipeline, self.model, plan, self.ranks, self._holders())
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
            restore.resume(learner, self.records.root / previous.folder, previous, maps.resized_maps(previous, day))
        elif course.origin:
            folder, record = course.origin
            say(f"Fine-tuning from {folder}.")
            resized, with_optimizer = maps.resized_maps(record, day), not self.start_options.fresh_optimizer
            restore.fine_tune(learner, folder, record, course.record.definition, resized, with_optimizer)
        if course.stretches and course.record.mapped_on:  # a table that starts afresh has no map yet
            unmapped = [name for name, own in learner.maps.items() if course.origin or not own.fingerprint]
            learner.move_to({name: maps.table_map(day, name) for name in unmapped})
        self.ranks.gather(None)  # the next checkpoint may remove the one that a slower rank is still reading
        return learner

    def _record_holdout(self, checkpoint: Checkpoint, holdout: dict[str, Any], writer: CheckpointWriter) -> None:
        pipeline, metrics = self.pipeline, holdout["metrics"]
        if self.plan.holdout:
            days = describe_days([segment.day for segment in self.plan.holdout])
            say(f"Holdout of {plural(holdout['eval_rows'], 'row')} of {days}: {headline(metrics)}.")
            for task in (task for task in pipeline.tasks if pipeline.tasks.named(task.lead, task) not in metrics):
                warn(
                    f"the holdout has no AUC, as label {task.label} does not take both 0 and 1 in it."
                    if task.loss.kind == "binary"
                    else f"no row of the holdout counts for {task.name}."
                )
        if metrics and not pipeline.train.split:  # a checkpoint is never chosen by a split's test rows
            self.records.write_metrics(checkpoint, metrics)
            writer.prune()
