"""Training by MLPerf's protocol: the holdout is scored on a fixed grid of steps, and the run ends at the target."""

import math
from typing import Any

from features.runtime.console import say, warn
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.config.segments import TrainingPhase
from trainer.loop.mlperf_log import FULL_SIZE, ResultLog, settings_logged, shortfalls
from trainer.loop.timeline_learner import TimelineLearner
from trainer.loop.trainer import Trainer


def eval_grid(samples: int, batch: int, share: float) -> tuple[int, int]:
    """The first step that is scored, and the steps between. A smaller run begins at the same share of its samples."""
    every = max(1, math.ceil(share * samples / batch))
    earliest = (4480 * batch + 135_331_840) // 3 * samples // FULL_SIZE["train_samples"]
    return max(1, -(-earliest // (every * batch))) * every, every


class _Reached(Exception):
    def __init__(self, record: Checkpoint) -> None:
        self.record = record


class MlperfTraining(Trainer):
    learner: TimelineLearner

    def run(self) -> Checkpoint:
        assert self.settings.mlperf
        self.spec, self.batch = self.settings.mlperf, self.settings.batch_size * self.settings.accumulate
        sizes = {
            "train_samples": sum(self.rows.span(own.segments) for own in self.course.stretches),
            "eval_samples": self.rows.span(self.course.holdout),
            "max_sequence_length": self.learner.model.longest,
        }
        self.first, self.every = eval_grid(sizes["train_samples"], self.batch, self.spec.eval_every)
        self.log, self.aucs = ResultLog(self.spec.log) if self.ranks.first else None, list[float]()
        self._begin(sizes)
        try:
            record = super().run()
            self._note("end", "block_stop")
            self._note("end", "run_stop", status="aborted")
        except _Reached as reached:
            record = reached.record
        faults, reached_it = shortfalls(sizes, best := max(self.aucs, default=None)), (best or 0) >= self.spec.target
        if self.log:
            self.findings = {"mlperf": {"log": str(self.log.file), "reached": reached_it, "not_compliant": faults}}
            if faults:
                self.log.events.event("not_a_compliant_result", "; ".join(faults))
                warn(f"this is not a compliant MLPerf result: {'; '.join(faults)}.")
            self.log.flush()
            say(f"MLPerf's events are in {self.log.file}.")
        return record

    def _begin(self, sizes: dict[str, int]) -> None:
        if self.log:
            events, on_gpu = self.log.events, self.ranks.device.type == "cuda"
            events.event("cache_clear", False)
            events.start("init_start", time_ms=int(self.course.planned_at * 1000))
            for key, value in (settings_logged(self.course.pipeline, self.ranks.count, on_gpu) | sizes).items():
                events.event(key, value)
            events.end("init_stop")
        self.ranks.gather(None)
        self._note("start", "run_start")  # no row or event has been read so far
        self._note("start", "block_start")

    def _pauses_after(self, step: int) -> bool:
        return step >= self.first and step % self.every == 0

    def _pause(self, stretch: TrainingPhase) -> None:
        self._note("end", "block_stop")
        self._note("start", "eval_start")
        self.aucs.append(auc := self.ranks.gather(self.score(self.course.holdout))[0]["metrics"].get("auc", 0.0))
        self._note("event", "eval_accuracy", auc)
        self._note("end", "eval_stop")
        if auc >= self.spec.target:
            self._note("end", "run_stop", status="success")
            say(f"The AUC is {auc:.4f} after {self.learner.steps:,} steps, which ends the run.")
            record = self._save(stretch)
            self.writer.wait()
            raise _Reached(record)
        self._note("start", "block_start")

    def _note(self, kind: str, key: str, value: float | None = None, **more: Any) -> None:
        """A day's last batch counts as a whole one."""
        if self.log:
            getattr(self.log.events, kind)(key, value, {"samples_count": self.learner.steps * self.batch} | more)
            if key in ("run_start", "eval_stop"):
                self.log.flush()
