"""Timelines in scoring: from the events that travel with the model, or from those that rows bring."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import blame_parent_rows, refuse_rows
from features.columns.days import day_from_number, day_numbers
from features.columns.ragged import Ragged, to_mask
from features.columns.values import to_plain_array
from features.config.feature_set import FeatureSet
from features.engine.feature_engine import FeatureEngine
from features.engine.timelines import visible_until
from features.operators.point_in_time.timeline import Timeline
from trainer.batch.feature_batch import EventLog, EventSpans
from trainer.batch.timelines.stored_logs import timeline_clock
from trainer.serving.point_in_time import PastState


class ServedTimeline:
    """Its methods take a table that has the rows' time column, if they give one."""

    def __init__(
        self, features: FeatureSet, timeline: Timeline, past: PastState, state: Mapping[str, pa.Table]
    ) -> None:
        self.features, self.timeline, self.past, self.clock = (
            features,
            timeline,
            past,
            timeline_clock(features, timeline),
        )
        events = state[timeline.time_feature]
        for name in timeline.fields:
            events = events.append_column(name, state[name]["value"])
        self.log = EventLog.from_state(features, timeline, events)

    def of_keys(self, keys: np.ndarray, timed: pa.Table) -> EventSpans:
        now, days = self.past.times(timed, self.timeline.name, " and ".join(self.timeline.features))
        return self.log.spans(keys, self._limits(now, days), np.zeros_like(now), now, self.clock.length)

    def _limits(self, now: np.ndarray, days: np.ndarray) -> np.ndarray:
        limits = np.empty_like(now)
        for day, own in split_by_group(np.arange(len(now)), days):
            limits[own] = visible_until(self.clock, now[own], day_from_number(day), self.past.clock.zone)
        return limits

    def brought(self, columns: Mapping[str, pa.Array], decimals: Mapping[str, str | None]) -> EventSpans:
        """Without their times. Rows in a run that bring the same events share them, and so can share a pass."""
        rows = len(columns[self.timeline.time_feature])
        fresh = [row == 0 or any(own[row] != own[row - 1] for own in columns.values()) for row in range(rows)]
        firsts = np.flatnonzero(fresh)
        with blame_parent_rows(firsts, rows):
            lengths, log = self._log(pa.table({name: own.take(firsts) for name, own in columns.items()}), decimals)
        stops, owners = np.cumsum(lengths), np.cumsum(fresh, dtype=np.int64) - 1
        return EventSpans(log, stops - lengths, stops, np.zeros_like(stops))[owners]

    def at_their_times(self, spans: EventSpans, timed: pa.Table) -> EventSpans:
        """A row sees of what it brings only what training would show it. One without a time comes after all of that."""
        given, times = self.past.given_times(timed), np.append(spans.log.times, 0)
        latest = np.where(spans.stops > spans.starts, times[spans.stops - 1], self.past.beginning)
        now = np.where(
            to_mask(given.is_valid()), given.fill_null(0).to_numpy(), np.maximum(latest, self.past.beginning)
        )
        tied = self.clock.refresh == "event" and self.clock.ties == "source_order"
        stops, limits = (
            spans.stops.copy(),
            self._limits(now, day_numbers(pa.array(now), self.past.clock.zone).to_numpy()) + tied,
        )
        for row in np.flatnonzero((latest >= limits) & (stops > spans.starts) & to_mask(given.is_valid())):
            stops[row] = spans.starts[row] + times[spans.starts[row] : stops[row]].searchsorted(limits[row])
        return EventSpans(spans.log, np.maximum(spans.starts, stops - self.clock.length), stops, now)

    def _log(self, raw: pa.Table, decimals: Mapping[str, str | None]) -> tuple[np.ndarray, EventLog]:
        names, features = self.timeline.features, self.features
        found = FeatureEngine(features, raw, lambda own, name: to_plain_array(own.raw[name]), decimals).columns(names)
        times, *fields = (Ragged.of(found[features.features[name].column(name)]) for name in names)
        for name, own in zip(self.timeline.fields, fields, strict=True):
            refuse_rows(
                f"column {name}",
                own.lengths != times.lengths,
                f"lists differ in length from {names[0]}",
                "Give one value an event.",
            )
        micros, back = times.values.to_numpy(), np.zeros(len(raw), bool)
        back[times.parents[(np.diff(micros, prepend=0) < 0) & (times.positions > 0)]] = True
        refuse_rows(f"column {names[0]}", back, "lists of times go backwards", "Give the oldest event first.")
        encoded = {name: own.values for name, own in zip(self.timeline.fields, fields, strict=True)}
        return times.lengths, EventLog.from_columns(features, times.parents, micros, encoded)
