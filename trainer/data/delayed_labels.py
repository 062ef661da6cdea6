"""Which rows a segment has for tasks that wait for outcomes. Each row is in just one segment for each task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from features.columns.days import day_to_number
from features.runtime.errors import RecmillError
from features.store.delayed_labels import LabelWindows, closing_day_range, label_windows
from features.store.manifest import TIME, Manifest
from trainer.config.segments import DUE_COLUMN_PREFIX, Cut, Segment


def reached(times: np.ndarray, ids: np.ndarray, cut: Cut) -> np.ndarray:
    return (times > cut[0]) | ((times == cut[0]) & (ids >= cut[1]))


@dataclass(frozen=True)
class Maturing:
    """The rows of `day` in a segment, which takes the windows that close after the day `after` and by its own."""

    day: date
    after: date
    closings: Mapping[str, LabelWindows | None]
    """By the name of a column of marks. None for the tasks that do not wait."""

    def marks(self, segment: Segment, times: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
        found = {}
        for name, closing in self.closings.items():
            days = closing.closing_days(times) if closing else np.full(len(times), day_to_number(self.day))
            due, moments = (
                (days > day_to_number(self.after)) & (days <= day_to_number(segment.day)),
                times + (closing.delay if closing else 0),
            )
            due &= reached(moments, ids, segment.start) if segment.start else True
            found[name] = due & ~reached(moments, ids, segment.stop) if segment.stop else due
        return found


def closing_on(segment: Segment, manifests: Mapping[date, Manifest], dues: Sequence[str]) -> Iterator[Maturing]:
    """One for each day that may have such rows, whether or not they can still be read."""
    filled = [day for day, own in manifests.items() if day <= segment.day and (own.rows or own.expired_rows)]
    after = max((day for day in filled if day < segment.day), default=date.min)
    waits = {name: _waits(name) for name in dues}
    for manifest in (manifests[day] for day in filled if day not in segment.without):
        if TIME not in manifest.columns or not all(name in manifest.outcomes for own in waits.values() for name in own):
            continue
        delays = {name: max(manifest.outcomes[each].delay for each in own) for name, own in waits.items() if own}
        spans = (closing_day_range(manifest, delay) for delay in delays.values())
        prompt = manifest.day == segment.day and len(delays) < len(waits)
        if prompt or any(first <= segment.day and last > after for first, last in spans):
            closings = {name: label_windows(manifest, delays[name]) if name in delays else None for name in waits}
            yield Maturing(manifest.day, after, closings)


def can_join(earlier: Manifest, day: Manifest) -> bool:
    """Whether its rows are there, and were built as that day's were."""
    fits = earlier.fit_fingerprints.items() <= day.fit_fingerprints.items()
    return bool(earlier.rows) and fits and not earlier.changed_keys(day.spec)


def maturing(segment: Segment, manifests: Mapping[date, Manifest], dues: Sequence[str]) -> Iterator[Maturing]:
    """Those that can be read."""
    for own in closing_on(segment, manifests, dues):
        if can_join(manifest := manifests[own.day], manifests[segment.day]):
            for outcome in {outcome for name in dues for outcome in _waits(name)}:
                first, last = closing_day_range(manifest, (record := manifest.outcomes[outcome]).delay)
                if first <= segment.day and (record.through or date.min) < min(segment.day, last):
                    raise RecmillError(f"The labels {outcome} of {own.day} have not been filled in. Run recmill fg.")
            yield own


def _waits(due: str) -> list[str]:
    return list(filter(None, due.removeprefix(DUE_COLUMN_PREFIX).split(",")))
