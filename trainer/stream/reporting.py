"""What a stream shows and logs as it goes."""

import time
from collections.abc import Mapping

from features.columns.times import SECOND, to_datetime
from features.runtime.console import plural, say, warn
from trainer.loop.metrics_logger import headline
from trainer.stream.judge import Finding
from trainer.stream.progress import StreamProgress
from trainer.tracking.run import TrackedRun


class Reporter:
    def __init__(self, run: TrackedRun, progress: StreamProgress) -> None:
        self.run, self.progress, self.held = run, progress, ""
        self._counts, self._loss, self._at = dict(progress.counts), 0.0, time.monotonic()

    def report(self, finding: Finding, lag: int, loss: float, step: int, sizes: list[int], outcome: str) -> None:
        """`loss` is the sum over all rows so far."""
        counts, now = self.progress.counts, time.monotonic()
        new = {name: count - self._counts[name] for name, count in counts.items()}
        behind = max(0, time.time() - self.progress.time / SECOND) if lag else 0
        figures: dict[str, float] = {"lag": lag, "lag_seconds": behind, "held": bool(finding.objections), **counts}
        figures |= {"events_per_second": new["trained_rows"] / (now - self._at)}
        figures |= {"delta_bytes": sizes[-1]} if sizes else {}
        if new["trained_rows"]:
            figures |= {"train_loss": (loss - self._loss) / new["trained_rows"], **finding.metrics}
            figures |= {f"daily_{name}": value for name, value in finding.daily.items()}
        self.run.log_metrics({name: float(value) for name, value in figures.items()}, step)
        self._counts, self._loss, self._at = dict(counts), loss, now
        if new["messages"]:
            say(self._line(new, finding, lag, outcome))
        self._tell_of_holding("; ".join(finding.objections))

    def _line(self, new: Mapping[str, int], finding: Finding, lag: int, outcome: str) -> str:
        parts = [f"learnt {plural(new['trained_rows'], 'event')}"]
        parts += [f"passed over {new['passed_over']:,}"] * bool(new["passed_over"])
        parts += [f"{new['late']:,} too late for point-in-time values"] * bool(new["late"])
        parts += [f"{plural(lag, 'message')} behind"] * bool(lag)
        lead = headline(finding.metrics).partition(", ")[0], headline(finding.daily).partition(", ")[0].split()[-1]
        parts += [f"{lead[0]} against the daily model's {lead[1]}"] * bool(finding.metrics and new["trained_rows"])
        return f"{to_datetime(self.progress.time):%Y-%m-%d %H:%M:%S}: {', '.join(parts)}.{outcome}"

    def _tell_of_holding(self, reason: str) -> None:
        if bool(reason) != bool(self.held):
            warn(f"deltas are held back: {reason}.") if reason else say("Deltas pass the gate again.")
            self.run.log_params_and_tags({}, {"recmill.held": reason[:4000]})
        self.held = reason
