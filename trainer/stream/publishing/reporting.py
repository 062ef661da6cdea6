"""Prints the stream's progress, and logs its metrics to MLflow."""

import time
from collections.abc import Mapping

from features.columns.times import SECOND, to_datetime
from features.runtime.console import plural, say, warn
from trainer.loop.metrics_logger import headline
from trainer.stream.checkpoint import StreamProgress
from trainer.stream.publishing.delta_gate import DeltaVerdict
from trainer.tracking.run import TrackedRun


class StreamReporter:
    """Reports how `progress` has changed since the last report."""

    def __init__(self, run: TrackedRun, progress: StreamProgress) -> None:
        self.run, self.progress = run, progress
        self._last_counts = dict(progress.counts)
        self._last_total_loss = 0.0
        self._reported_at = time.monotonic()
        self._was_held_back = False

    def report(
        self,
        verdict: DeltaVerdict,
        lag: int,
        total_loss: float,
        step: int,
        delta_bytes: list[int],
        delta_number: int | None,
    ) -> None:
        """Logs one point of each metric, and prints a line if messages have come.

        `lag` is in messages, `total_loss` is summed over this run's rows, and `delta_number` is that of a new delta.
        """
        counts, now = self.progress.counts, time.monotonic()
        new_counts = {name: count - self._last_counts[name] for name, count in counts.items()}
        new_rows = new_counts["trained_rows"]
        metrics: dict[str, float] = {
            "lag": lag,
            "lag_seconds": max(0, time.time() - self.progress.time / SECOND) if lag else 0,
            "held": bool(verdict.objections),
            **counts,
            "events_per_second": new_rows / (now - self._reported_at),
        }
        if delta_bytes:
            metrics["delta_bytes"] = delta_bytes[-1]
        if new_rows:
            metrics |= {"train_loss": (total_loss - self._last_total_loss) / new_rows, **verdict.metrics}
            metrics |= {f"daily_{name}": value for name, value in verdict.daily_metrics.items()}
        self.run.log_metrics({name: float(value) for name, value in metrics.items()}, step)
        self._last_counts, self._last_total_loss, self._reported_at = dict(counts), total_loss, now
        if new_counts["messages"]:
            say(self._progress_line(new_counts, verdict, lag, delta_number))
        self._report_gate_change("; ".join(verdict.objections))

    def _progress_line(
        self, new_counts: Mapping[str, int], verdict: DeltaVerdict, lag: int, delta_number: int | None
    ) -> str:
        parts = [f"trained on {plural(new_counts['trained_rows'], 'event')}"]
        if new_counts["passed_over"]:
            parts.append(f"skipped {new_counts['passed_over']:,}")
        if new_counts["late"]:
            parts.append(f"{new_counts['late']:,} too late for point-in-time values")
        if lag:
            parts.append(f"{plural(lag, 'message')} behind")
        if verdict.metrics and new_counts["trained_rows"]:
            first_metric = headline(verdict.metrics).partition(", ")[0]
            daily_value = headline(verdict.daily_metrics).partition(", ")[0].split()[-1]
            parts.append(f"{first_metric} against the daily model's {daily_value}")
        line = f"{to_datetime(self.progress.time):%Y-%m-%d %H:%M:%S}: {', '.join(parts)}."
        if delta_number:
            return f"{line} Delta {delta_number}."
        return f"{line} Held back." if verdict.objections else line

    def _report_gate_change(self, reason: str) -> None:
        if bool(reason) == self._was_held_back:
            return
        if reason:
            warn(f"deltas are held back: {reason}.")
        else:
            say("Deltas pass the gate again.")
        self.run.log_params_and_tags({}, {"recmill.held": reason[:4000]})
        self._was_held_back = bool(reason)
