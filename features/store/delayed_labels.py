"""Works out from the manifests alone which days' delayed labels must be computed, and which days that reads.

A row's label is decided by the outcomes, such as purchases, that follow it within a time window.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from features.columns.days import day_from_number, day_numbers, day_span, day_to_number
from features.config.outcomes import OutcomeSpec
from features.config.spec_diff import without_format_hints
from features.runtime.sections import fingerprint
from features.store.manifest import TIME_COLUMN, Manifest

Manifests = Mapping[date, Manifest]
MAX_TIME_SKEW = timedelta(2)
"""A row whose time is further than this from its partition's day takes no outcome, and its label stays null."""
NEVER_CLOSES = np.iinfo(np.int32).max
"""Stands in for the day number on which a row's label window closes, if the row's time is invalid."""


@dataclass(frozen=True)
class LabelWindows:
    """When the label windows of one day's rows close. Times and `delay` are in microseconds."""

    day: date
    delay: int
    zone: str

    @property
    def valid_time_range(self) -> tuple[int, int]:
        """The first and the last time, in microseconds, that are within MAX_TIME_SKEW of the day."""
        first, _ = day_span(self.day - MAX_TIME_SKEW, self.zone)
        _, stop = day_span(self.day + MAX_TIME_SKEW, self.zone)
        return first, stop - 1

    def closing_day_numbers(self, times: np.ndarray) -> np.ndarray:
        """Returns for each row's time the day number (days since 1970) on which its label window closes.

        A row whose time is outside `valid_time_range` gets NEVER_CLOSES.
        """
        first, last = self.valid_time_range
        days = day_numbers(pa.array(np.clip(times, first, last) + self.delay), self.zone).to_numpy()
        return np.where((times >= first) & (times <= last), np.maximum(days, day_to_number(self.day)), NEVER_CLOSES)


def label_windows(manifest: Manifest, delay: int) -> LabelWindows:
    """Returns the windows of a stored day's rows, for an outcome with this `delay`."""
    return LabelWindows(manifest.day, delay, manifest.spec["source"].get("timezone", "UTC"))


def row_time_range(manifest: Manifest) -> tuple[int, int]:
    """Returns the times of a day's first and last row, clipped to within MAX_TIME_SKEW of the day."""
    time_stats = manifest.columns[TIME_COLUMN]
    first, last = label_windows(manifest, delay=0).valid_time_range  # the range does not depend on the delay
    earliest, latest = (min(max(int(time or 0), first), last) for time in (time_stats.min, time_stats.max))
    return earliest, latest


def closing_day_range(manifest: Manifest, delay: int) -> tuple[date, date]:
    """Returns the first and the last day on which a window of the day's rows closes."""
    first, last = label_windows(manifest, delay).closing_day_numbers(np.array(row_time_range(manifest)))
    return day_from_number(first), day_from_number(last)


class OutcomeDay(NamedTuple):
    """A stored day's outcomes, which are those logged after `previous_day` and up to the end of `day`."""

    day: date
    previous_day: date
    """The stored day before `day`, or `date.min` if there is none."""


@dataclass(frozen=True)
class LabelUpdate:
    """The work of filling in one day's labels of one outcome."""

    day: date
    through: date
    """Rows whose windows close by this day get a label."""
    touch_days: list[date]
    """The days whose rows ("touches") may be credited with the same outcomes as this day's rows."""
    outcome_days: list[OutcomeDay]
    """The stored days that may hold outcomes for this day's rows."""
    basis: str
    """A digest of the labels' inputs. The labels are up to date if `OutcomeRecord.basis` equals it."""


def label_updates_due(manifests: Manifests, name: str, spec: OutcomeSpec) -> list[LabelUpdate]:
    """Returns an update for each day whose labels of the outcome `name` would change."""
    definition = without_format_hints(spec.label_definition)
    matching_manifests = {
        day: manifest
        for day, manifest in manifests.items()
        if name in manifest.outcomes and without_format_hints(manifest.spec["labels"][name]) == definition
    }
    time_ranges = {
        day: row_time_range(manifest) for day, manifest in matching_manifests.items() if TIME_COLUMN in manifest.columns
    }
    updates = []
    for day, (earliest, latest) in time_ranges.items():
        if not matching_manifests[day].rows:
            continue
        first_closing, last_closing = closing_day_range(matching_manifests[day], spec.delay)
        through = min(last_closing, max(matching_manifests))
        if first_closing > through:
            continue
        start = earliest - spec.window_micros if spec.touch == "first" else earliest
        stop = latest + spec.window_micros
        touch_days = [
            other
            for other, (first, last) in time_ranges.items()
            if other <= last_closing and last >= start and first <= stop
        ]
        # A day later than `through` is read too if it follows a gap, since it holds the outcomes logged in the gap.
        outcome_days = [
            OutcomeDay(other, previous_day)
            for previous_day, other in pairwise([date.min, *matching_manifests])
            if other >= day and previous_day < through
        ]
        arrival_days = [outcome_day.day for outcome_day in outcome_days]
        row_digests = [matching_manifests[other].content_fingerprint for other in touch_days]
        outcome_digests = [matching_manifests[other].outcomes[name].digest for other in arrival_days]
        basis = fingerprint([through, row_digests, outcome_digests])

        stored = matching_manifests[day].outcomes[name]
        # If retention has deleted some input days, recomputing would give worse labels, so keep the stored ones.
        some_expired = any(matching_manifests[other].expired_rows is not None for other in (*touch_days, *arrival_days))
        if basis != stored.basis and not (some_expired and stored.through == through):
            updates.append(LabelUpdate(day, through, touch_days, outcome_days, basis))
    return updates


def days_needed_for_labels(manifests: Manifests, protected_days: Collection[date]) -> set[date]:
    """Returns the days whose rows retention must keep for the sake of delayed labels.

    Training on a day also reads the older rows whose label windows close on it, and labelling a day with open windows
    reads the older rows that compete for its outcomes. So a day is kept if its last window closes on or after the
    earliest day that is protected or still has open windows.
    """
    last_closing = {
        day: closing_day_range(manifest, max(record.delay for record in manifest.outcomes.values()))[1]
        for day, manifest in manifests.items()
        if manifest.outcomes and manifest.rows
    }
    newest = max(manifests, default=date.min)
    open_days = [day for day, closing in last_closing.items() if closing > newest]
    first_protected = min([*protected_days, *open_days], default=date.max)
    return {day for day, closing in last_closing.items() if closing >= first_protected}
