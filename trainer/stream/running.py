"""The stream's loop on one daily model, which every rank runs in step."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from features.columns.times import SECOND
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.sections.stream import StreamSpec
from trainer.serving.stored.row_format import RowFormat
from trainer.stream.base import ChampionWatcher
from trainer.stream.delta_publisher import DeltaPublisher
from trainer.stream.feed import Feed
from trainer.stream.judge import Finding
from trainer.stream.rejects import MOST_HELD, RejectFiles
from trainer.stream.reporting import Reporter
from trainer.stream.state import StreamState

CHUNK_ROWS = 8192
"""Features are computed, and ids admitted, for about so many at a time."""


@dataclass(frozen=True)
class Lead:
    """What only the first rank has."""

    courier: DeltaPublisher
    lookout: ChampionWatcher
    rejects: RejectFiles
    reporter: Reporter


@dataclass(frozen=True)
class Orders:
    """All that depends on a clock or a thread, which the ranks must agree on."""

    stop: bool
    writing: bool
    overdue: bool
    report: bool
    sides: bool
    outdated: bool


class Running:
    def __init__(
        self, state: StreamState, spec: StreamSpec, feed: Feed, writer: CheckpointWriter, lead: Lead | None
    ) -> None:
        self.state, self.spec, self.feed, self.writer, self.lead = state, spec, feed, writer, lead
        self.progress, self.learner, self.ranks = state.progress, state.model.learner, feed.ranks
        self.finding, self._published_step, self._reported_at = Finding({}, {}, []), -1, time.monotonic()
        self._mark_saved()

    def run(self, until_caught_up: bool, stops: Callable[[], bool]) -> bool:
        """Whether it ended because the stream is to begin again on another daily model."""
        while True:
            if chunk := self.feed.next(self._chunk_rows(), self.spec.wait_seconds, until_caught_up):
                rejects = self.state.take_in(chunk)
                if self.lead:
                    self.lead.rejects.held += rejects
            self.progress.offsets, merger = self.feed.merger.offsets, self.feed.merger
            done = until_caught_up and merger.at_end and not merger.lag
            every = self.ranks.all_gather(self._orders(stops(), done))
            orders, stop = every[0], any(own.stop for own in every)
            if orders.outdated and not stop:
                self._finish(publish=False)
                return True
            if stop or done:
                self._finish(publish=True)
                return False
            # A checkpoint that is due waits for the one before it, and training does not.
            if not any(own.writing for own in every) and (orders.overdue or self._is_due()):
                self.save()
            if orders.report:
                self._report()
            if orders.sides:
                self.state.computer.sides.renew()

    def _orders(self, stop: bool, done: bool) -> Orders:
        lead, now, minutes = self.lead, time.monotonic(), self.learner.settings.checkpoint.every_minutes
        if not (writing := self.writer.busy):
            self.writer.wait()  # raises if it has failed
        if lead and done:
            lead.lookout.look()
        if lead and len(lead.rejects.held) > MOST_HELD:
            lead.rejects.write(self.writer.number + 1)
        return Orders(
            stop,
            writing,
            overdue=bool(minutes and now > self._saved_at + 60 * minutes and self._is_unsaved),
            report=now > self._reported_at + self.spec.publish_seconds,
            sides=self.state.computer.sides.is_due(),
            outdated=bool(lead and lead.lookout.outdated),
        )

    def _chunk_rows(self) -> int:
        batch, every = self.state.model.batch, self.spec.checkpoint.every_steps
        return batch * max(1, min(CHUNK_ROWS // batch, every - self.learner.steps % every if every else CHUNK_ROWS))

    def _is_due(self) -> bool:
        steps, minutes = self.spec.checkpoint.every_steps, self.spec.checkpoint.every_event_minutes
        span = (minutes or 0) * 60 * SECOND
        by_steps = steps and self.learner.steps // steps > self._saved_step // steps
        return bool(by_steps or (span and self.progress.time // span > self._saved_time // span))

    @property
    def _is_unsaved(self) -> bool:
        return self.progress.offsets != self._saved_offsets

    def _mark_saved(self) -> None:
        self._saved_step, self._saved_time = self.learner.steps, self.progress.time
        self._saved_offsets, self._saved_at = dict(self.progress.offsets), time.monotonic()

    def save(self) -> None:
        if self.lead:
            self.lead.rejects.write(self.writer.number + 1)
        self.state.save(self.writer, self.lead.reporter.run.id if self.lead else None)
        self._mark_saved()

    def _report(self, publish: bool = True) -> None:
        """And publishes a delta, if there is one and it passes the gate."""
        lead, progress, outcome = self.lead, self.progress, ""
        whole = self.ranks.run_on_rank0(lambda: self._verdict() if publish else None)
        delta = None
        if whole is not None:
            form = RowFormat(self.state.base.precision, self.learner.model.table_dim)
            delta = self.state.model.delta(whole, form, progress.counts["trained_rows"], progress.time)
            self._published_step = self.learner.steps
        if lead:
            outcome = f" Delta {lead.courier.number + 1}." if delta else " Held back." * bool(self.finding.objections)
            if publish and not lead.courier.busy:
                lead.courier.send(delta, bool(whole))
            lead.rejects.write(self.writer.number + 1)
            figures = self.feed.merger.lag, self.state.model.loss, self.learner.steps, lead.courier.sizes
            lead.reporter.report(self.finding, *figures, outcome)
        self._reported_at = time.monotonic()

    def _verdict(self) -> bool | None:
        """Whether the delta is to be a whole one. None if there is to be none."""
        assert self.lead and self.state.judge
        courier, rows = self.lead.courier, self.progress.counts["trained_rows"]
        self.finding = self.state.judge.finding(rows)
        news = self.learner.steps != self._published_step or not courier.chain
        return courier.wants_whole if rows and news and not (courier.busy or self.finding.objections) else None

    def _finish(self, publish: bool) -> None:
        if publish and self._is_unsaved:
            self.save()
        if self.lead:
            self.lead.courier.wait()
        self._report(publish)
        self.writer.wait()
        if self.lead:
            self.lead.courier.wait()

    def result(self) -> dict[str, Any]:
        assert self.lead
        courier = self.lead.courier
        return {
            "version": self.state.base.version.number,
            "run_id": self.lead.reporter.run.id,
            "checkpoint": self.writer.number,
            "offsets": {str(partition): offset for partition, offset in self.progress.offsets.items()},
            "lag": self.feed.merger.lag,
            "rows_since_version": self.progress.counts["trained_rows"],
            "metrics": self.finding.metrics,
            "daily_metrics": self.finding.daily,
            "delta": courier.chain[-1].number if courier.chain else None,
            "delta_bytes": courier.sizes,
            "held": "; ".join(self.finding.objections) or None,
        }
