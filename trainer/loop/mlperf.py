"""Trains by MLPerf's protocol: the holdout is evaluated on a fixed grid of steps, until the target AUC is met."""

import math
from typing import Any, Literal

from features.runtime.console import say, warn
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.config.segments import TrainingPhase
from trainer.loop.mlperf_log import FULL_SIZE, ResultLog, compliance_problems, logged_settings
from trainer.loop.trainer import StepHook, Trainer
from trainer.models.sequential.dlrm_hstu import DLRMHSTU


def eval_grid(samples: int, batch_size: int, eval_every: float) -> tuple[int, int]:
    """Returns the first step that is evaluated, and the steps between evaluations, `eval_every` of the samples apart.

    The benchmark sets the earliest evaluation by the batch size. A smaller run begins at the same share of its samples.
    """
    interval = max(1, math.ceil(eval_every * samples / batch_size))
    earliest_sample = (4480 * batch_size + 135_331_840) // 3 * samples // FULL_SIZE["train_samples"]
    return max(1, -(-earliest_sample // (interval * batch_size))) * interval, interval


class _TargetReached(Exception):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


class MlperfRun:
    """Runs a `Trainer` under `train.mlperf`. Every rank makes one, and rank 0 writes the log."""

    def __init__(self, trainer: Trainer) -> None:
        settings, plan, model = trainer.settings, trainer.plan, trainer.train_step.model
        assert settings.mlperf and isinstance(model, DLRMHSTU)
        self.trainer = trainer
        self.spec = settings.mlperf
        self.batch_size = settings.batch_size * settings.accumulate
        self.sizes = {
            "train_samples": sum(trainer.dataset.rows.position_count(phase.segments) for phase in plan.phases),
            "eval_samples": trainer.dataset.rows.position_count(plan.holdout),
            "max_sequence_length": model.max_length,
        }
        self.log = ResultLog(self.spec.log) if trainer.ranks.is_rank0 else None
        self.aucs: list[float] = []

    def run(self) -> tuple[Checkpoint, dict[str, Any]]:
        """Returns the last checkpoint, and on rank 0 the entries to add to the command's JSON."""
        first_step, interval = eval_grid(self.sizes["train_samples"], self.batch_size, self.spec.eval_every)
        hook = StepHook(lambda step: step >= first_step and step % interval == 0, self._evaluate)
        self._log_start()
        try:
            checkpoint = self.trainer.run(hook)
            self._log_event("end", "block_stop")
            self._log_event("end", "run_stop", status="aborted")
        except _TargetReached as reached:
            checkpoint = reached.checkpoint
        if not self.log:
            return checkpoint, {}

        best_auc = max(self.aucs, default=0)
        if problems := compliance_problems(self.sizes, best_auc):
            self.log.events.event("not_a_compliant_result", "; ".join(problems))
            warn(f"this is not a compliant MLPerf result: {'; '.join(problems)}.")
        self.log.flush()
        say(f"MLPerf's events are in {self.log.file}.")
        summary = {"log": str(self.log.file), "reached": best_auc >= self.spec.target, "not_compliant": problems}
        return checkpoint, {"mlperf": summary}

    def _log_start(self) -> None:
        plan, ranks = self.trainer.plan, self.trainer.ranks
        if self.log:
            events = self.log.events
            events.event("cache_clear", False)
            events.start("init_start", time_ms=int(plan.planned_at * 1000))
            settings = logged_settings(plan.pipeline, ranks.count, on_gpu=ranks.device.type == "cuda")
            for key, value in (settings | self.sizes).items():
                events.event(key, value)
            events.end("init_stop")
        ranks.barrier()
        self._log_event("start", "run_start")  # no row or event has been read so far
        self._log_event("start", "block_start")

    def _evaluate(self, phase: TrainingPhase) -> None:
        trainer = self.trainer
        self._log_event("end", "block_stop")
        self._log_event("start", "eval_start")
        auc = trainer.evaluate(trainer.plan.holdout).metrics.get("auc", 0.0)
        self.aucs.append(auc)
        self._log_event("event", "eval_accuracy", auc)
        self._log_event("end", "eval_stop")
        if auc >= self.spec.target:
            self._log_event("end", "run_stop", status="success")
            say(f"The AUC is {auc:.4f} after {trainer.train_step.steps:,} steps, which ends the run.")
            checkpoint = trainer.save(phase)
            trainer.writer.wait()
            raise _TargetReached(checkpoint)
        self._log_event("start", "block_start")

    def _log_event(
        self, kind: Literal["start", "end", "event"], key: str, value: float | None = None, **metadata: Any
    ) -> None:
        if not self.log:
            return
        samples = self.trainer.train_step.steps * self.batch_size  # a day's last batch counts as a whole one
        getattr(self.log.events, kind)(key, value, {"samples_count": samples} | metadata)
        if key in ("run_start", "eval_stop"):
            self.log.flush()
