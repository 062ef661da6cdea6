"""The training loop, which every rank runs in step."""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from features.runtime.allocator import keep_freed_blocks
from features.runtime.console import say, warn
from features.runtime.errors import JobStopped
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.restore import resume
from trainer.checkpoint.stored_maps import StoredMaps
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.segments import Segment, TrainingPhase
from trainer.data.rows import Rows, StoredRows
from trainer.distributed.sigterm import on_sigterm
from trainer.evaluation.scoring import ScoreFile, score_rows
from trainer.loop.metrics_logger import MetricsLogger
from trainer.loop.train_step import TrainBatch, TrainStep
from trainer.planning.plan import TrainingPlan


class Trainer:
    def __init__(
        self,
        course: TrainingPlan,
        learner: TrainStep,
        rows: StoredRows,
        maps: StoredMaps,
        writer: CheckpointWriter,
        journal: MetricsLogger,
    ) -> None:
        self.course, self.learner, self.rows, self.maps = course, learner, rows, maps
        self.writer, self.journal, self.settings, self.ranks = writer, journal, learner.settings, learner.ranks
        self.record = course.record
        self.asked_to_stop, self.saved_at = False, time.monotonic()
        self.validated: dict[str, float] | None = None
        """The model's metrics on the validation rows."""
        self.findings: dict[str, Any] = {}
        """For the job's result."""

    def run(self) -> Checkpoint:
        """Gives the last checkpoint, once it is written."""
        keep_freed_blocks()
        with on_sigterm(lambda: setattr(self, "asked_to_stop", True)), self.journal.progress():
            for stretch in self.course.stretches:
                self._stretch(stretch)
                self.record = self.record.model_copy(update={"trained": self.record.trained | stretch.as_trained})
            record = self._save(None, self.validated)
            self.writer.wait()
            if self.settings.has_no_rate(self.learner.steps - 2):
                warn("the schedule had brought a rate down to 0 before the last rows. Give it more steps, or a floor.")
            if any(self.ranks.gather(self.asked_to_stop)):
                raise self._stopped(record)
        return record

    def score(self, segments: Sequence[Segment], file: ScoreFile | None = None) -> dict[str, Any]:
        """Through the model's own maps. Only the first rank, which sees every score, gets the metrics."""
        maps = self.learner.scoring_maps()
        return score_rows(
            self.rows,
            segments,
            maps,
            self.learner.tasks,
            self.learner.outputs,
            self.course.pipeline.metric_columns if self.ranks.first else None,
            file,
        )

    def _stretch(self, stretch: TrainingPhase) -> None:
        learner, (*_, last) = self.learner, stretch.segments
        begun = stretch.epoch or stretch.position
        if (
            self.settings.score_days
            and self.record.trained
            and stretch.segments == [last]
            and not (begun or last.split)
        ):
            self.journal.day(last.day, self.score([last]), learner.steps)
        # Maps never go back, which would drop the newer ids' vectors.
        if last.day >= (self.record.mapped_on or last.day):
            learner.move_to(self.maps.table_maps(last.day))
            self.record = self.record.model_copy(update={"mapped_on": last.day})
            self.journal.tables(self.course.manifests[last.day], learner.steps)

        while stretch.epoch < stretch.epochs and not self._out_of_patience(stretch):
            for table in learner.tables.values() if not stretch.position else ():
                table.begin_epoch(stretch.epoch, stretch.epochs)
            learner.occasion = self.settings.seed, stretch.segments[0].day.toordinal(), stretch.epoch
            self._epoch(stretch)
            stretch = self._validated(replace(stretch, epoch=stretch.epoch + 1, position=0))
        if self.settings.patience and stretch.best and stretch.best[1] != stretch.epoch:
            self._return_to(stretch.best[0])
            self._validate(stretch)
            say(f"Stopped after epoch {stretch.epoch}, and went back to epoch {stretch.best[1]}, which did best.")
        for table in learner.tables.values():
            table.end_epochs()

    def _epoch(self, stretch: TrainingPhase) -> None:
        learner, rate = self.learner, stretch.order.negative_rate
        ahead = self.settings.batches_ahead(self.ranks.device.type)
        ready = deque[tuple[Rows, TrainBatch]]()
        unread = deque[tuple[int, Callable[[], float], int, int]]()

        def prepare_another() -> bool:
            if (rows := next(batches, None)) is not None:
                ready.append((rows, learner.prepare(rows, rate)))
            return rows is not None

        with self.journal.epoch(stretch), closing(self._batches(stretch)) as source:
            batches = self.journal.timed(source)
            while ready or prepare_another():
                stop, late = self.ranks.any_of(self.asked_to_stop, self._is_late())
                # Preparing a batch marks its ids as met, so none may be prepared ahead of a checkpoint.
                while len(ready) <= ahead and not (stop or late):
                    if self._halts_after(learner.steps + len(ready)) or not prepare_another():
                        break
                rows, current = ready.popleft()
                loss = learner.step(current)
                unread.append((learner.steps, loss, len(rows), rows.position))
                # While the host is ahead, it reads a step's loss only once the device has the next step to go on with.
                while len(unread) > bool(ready):
                    step, loss, count, position = unread.popleft()
                    self.journal.step(step, loss(), count, position)
                if ((stop or late) and not ready) or self._saves_after(learner.steps):
                    record = self._save(replace(stretch, position=rows.position))
                    if stop:
                        self.writer.wait()
                        raise self._stopped(record)
                if self._pauses_after(learner.steps):
                    learner.sharded.settle()
                    self._pause(replace(stretch, position=rows.position))
            learner.sharded.settle()

    def _halts_after(self, step: int) -> bool:
        return self._saves_after(step) or self._pauses_after(step)

    def _saves_after(self, step: int) -> bool:
        return bool((every := self.settings.checkpoint.every_steps) and step % every == 0)

    def _pauses_after(self, step: int) -> bool:
        return False

    def _pause(self, stretch: TrainingPhase) -> None:
        """For a subclass, between two steps. It may score and save."""

    def _batches(self, stretch: TrainingPhase) -> Generator[Rows, None, None]:
        settings, others = self.settings, self.learner.target_columns
        size, cost = settings.batch_size * settings.accumulate, (settings.batch_cost or 0) * settings.accumulate
        looked_up = self.maps.maps_to_look_up(stretch.segments, self.learner.maps)
        if self.learner.tasks.dues:  # its rows are of several days
            looked_up = self.learner.owners
        return self.rows.batches(
            stretch.segments, others, looked_up, size, cost, stretch.order, stretch.epoch, stretch.position
        )

    def _is_late(self) -> bool:
        minutes = self.settings.checkpoint.every_minutes
        return bool(minutes and time.monotonic() > self.saved_at + 60 * minutes)

    def _save(self, progress: TrainingPhase | None, metrics: dict[str, float] | None = None) -> Checkpoint:
        run_id = self.journal.run.id if self.journal.run else None  # the first rank, which has it, writes the record
        now = {"progress": progress, "run_id": run_id, "job_rows": self.record.job_rows + self.journal.rows}
        record = self.writer.save(self.record.model_copy(update=now), metrics)
        self.journal.flush()
        self.saved_at = time.monotonic()
        return record

    def _validated(self, stretch: TrainingPhase) -> TrainingPhase:
        """Scores the validation rows after an epoch, and saves the model if it is the best so far."""
        if not stretch.validation:
            return stretch
        metrics = self._validate(stretch)
        self.journal.validation(stretch.epoch, metrics, self.learner.steps)
        merit = self.settings.merit(metrics)
        if merit is None:
            warn(f"the validation rows give no {self.settings.monitor}, so no epoch can count as the best.")
        elif (self.settings.patience or self.settings.checkpoint.keep_best) and not (
            stretch.best and stretch.best[2] >= merit
        ):
            stretch = replace(stretch, best=(self.writer.number + 1, stretch.epoch, merit))
            self._save(stretch, metrics)
        return stretch

    def _validate(self, stretch: TrainingPhase) -> dict[str, float]:
        self.validated = dict(self.ranks.gather(self.score(stretch.validation))[0]["metrics"])
        return self.validated

    def _out_of_patience(self, stretch: TrainingPhase) -> bool:
        return bool(
            self.settings.patience and stretch.best and stretch.epoch - stretch.best[1] >= self.settings.patience
        )

    def _return_to(self, number: int) -> None:
        self.writer.wait()
        records = self.writer.records
        best = self.ranks.decide(lambda: records.find(str(number), self.settings))
        resume(self.learner, records.root / best.folder, best, self.maps.resized_maps(best, best.map_day))
        self.ranks.gather(None)  # the next checkpoint removes this one

    def _stopped(self, record: Checkpoint) -> JobStopped:
        way = " --set train.mlperf=null" * bool(self.settings.mlperf)
        return JobStopped(
            f"Stopped by SIGTERM at step {record.steps}, with checkpoint {record.number} saved. "
            f"recmill train{way} goes on from there."
        )
