"""Works out, from the manifests alone, which days' labels are due to be filled in from outcomes, and from what."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa

from features.columns.days import day_from_number, day_numbers, day_span, day_to_number
from features.config.outcomes import OutcomeSpec
from features.config.spec_diff import without_format_hints
from features.runtime.sections import fingerprint
from features.store.manifest import TIME, Manifest

Manifests = Mapping[date, Manifest]
MAX_TIME_SKEW = timedelta(2)
"""A row whose time is further than this from its partition's day takes no outcome, and its label stays null."""
NEVER_CLOSES = np.iinfo(np.int32).max


@dataclass(frozen=True)
class LabelWindows:
    """When the label windows of one day's rows close. Times and `delay` are in microseconds."""

    day: date
    delay: int
    zone: str

    @property
    def valid_times(self) -> tuple[int, int]:
        """The first and the last time that is within MAX_TIME_SKEW of the day."""
        first, _ = day_span(self.day - MAX_TIME_SKEW, self.zone)
        _, stop = day_span(self.day + MAX_TIME_SKEW, self.zone)
        return first, stop - 1

    def closing_days(self, times: np.ndarray) -> np.ndarray:
        """Returns for each row's time the number of the day whose logs complete its label, or NEVER_CLOSES."""
        first, last = self.valid_times
        days = day_numbers(pa.array(np.clip(times, first, last) + self.delay), self.zone).to_numpy()
        return np.where((times >= first) & (times <= last), np.maximum(days, day_to_number(self.day)), NEVER_CLOSES)


def label_windows(manifest: Manifest, delay: int) -> LabelWindows:
    """Returns the windows of a stored day's rows, for an outcome with this `delay`."""
    return LabelWindows(manifest.day, delay, manifest.spec["source"].get("timezone", "UTC"))


def row_time_range(manifest: Manifest) -> tuple[int, int]:
    """Returns the times of a day's first and last row, clipped to within MAX_TIME_SKEW of the day."""
    times = manifest.columns[TIME]
    first, last = label_windows(manifest, 0).valid_times
    earliest, latest = (min(max(int(time or 0), first), last) for time in (times.min, times.max))
    return earliest, latest


def closing_day_range(manifest: Manifest, delay: int) -> tuple[date, date]:
    """Returns the first and the last day on which a window of the day's rows closes."""
    first, last = label_windows(manifest, delay).closing_days(np.array(row_time_range(manifest)))
    return day_from_number(first), day_from_number(last)


@dataclass(frozen=True)
class LabelUpdate:
    """The work of filling in one day's labels of one outcome."""

    day: date
    through: date
    """Rows whose windows close by this day get a label."""
    touch_days: list[date]
    """The days whose rows compete for the same outcomes."""
    arrivals: list[tuple[date, date]]
    """Each day whose outcomes count, with the stored day before it. It has all that were logged after that one."""
    basis: str
    """A digest of all that the labels are made from."""


def label_updates_due(manifests: Manifests, name: str, spec: OutcomeSpec) -> list[LabelUpdate]:
    """Returns an update for each day whose labels of the outcome `name` would change."""
    label = without_format_hints(spec.as_label)
    days = {
        day: manifest
        for day, manifest in manifests.items()
        if name in manifest.outcomes and without_format_hints(manifest.spec["labels"][name]) == label
    }
    time_ranges = {day: row_time_range(manifest) for day, manifest in days.items() if TIME in manifest.columns}
    updates = []
    for day, (earliest, latest) in time_ranges.items():
        if not days[day].rows:
            continue
        first_closing, last_closing = closing_day_range(days[day], spec.delay)
        through = min(last_closing, max(days))
        if first_closing > through:
            continue
        start = earliest - spec.window_micros if spec.touch == "first" else earliest
        stop = latest + spec.window_micros
        touch_days = [
            other
            for other, (first, last) in time_ranges.items()
            if other <= last_closing and last >= start and first <= stop
        ]
        arrivals = [
            (other, before) for before, other in pairwise([date.min, *days]) if other >= day and before < through
        ]
        arrival_days = [other for other, _ in arrivals]
        row_digests = [days[other].content_fingerprint for other in touch_days]
        outcome_digests = [days[other].outcomes[name].digest for other in arrival_days]
        basis = fingerprint([through, row_digests, outcome_digests])

        stored = days[day].outcomes[name]
        # Labels that are made again after retention has taken some of their days would be worse than those stored.
        some_expired = any(days[other].expired_rows is not None for other in (*touch_days, *arrival_days))
        if basis != stored.basis and not (some_expired and stored.through == through):
            updates.append(LabelUpdate(day, through, touch_days, arrivals, basis))
    return updates


def days_needed_for_labels(manifests: Manifests, needed: Collection[date]) -> set[date]:
    """Returns the days with windows that close on a `needed` day or are open, and the days their labels depend on."""
    last_closing = {
        day: closing_day_range(manifest, max(record.delay for record in manifest.outcomes.values()))[1]
        for day, manifest in manifests.items()
        if manifest.outcomes and manifest.rows
    }
    newest = max(manifests, default=date.min)
    open_days = [day for day, closing in last_closing.items() if closing > newest]
    first_needed = min([*needed, *open_days], default=date.max)
    return {day for day, closing in last_closing.items() if closing >= first_needed}
