"""Which days' labels are to be filled in from outcomes, and from what. It follows from the manifests alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date

from features.config.outcomes import LabelWindows, OutcomeSpec
from features.config.spec_diff import without_format_hints
from features.runtime.sections import fingerprint
from features.store.manifest import TIME, Manifest

Manifests = Mapping[date, Manifest]


def label_windows(manifest: Manifest, delay: int) -> LabelWindows:
    return LabelWindows(manifest.day, delay, manifest.spec["source"].get("timezone", "UTC"))


def times_of(manifest: Manifest) -> tuple[int, int]:
    """Of its first and last row, but for strays."""
    times, (first, last) = manifest.columns[TIME], label_windows(manifest, 0).usual
    earliest, latest = (min(max(int(own or 0), first), last) for own in (times.min, times.max))
    return earliest, latest


def closing_day_range(manifest: Manifest, delay: int) -> tuple[date, date]:
    return label_windows(manifest, delay).span(*times_of(manifest))


@dataclass(frozen=True)
class LabelUpdate:
    """One day's labels of one outcome."""

    day: date
    through: date
    """Rows whose windows close by this day get one."""
    touches: list[date]
    """The days whose rows may take the same outcomes."""
    arrivals: list[tuple[date, date]]
    """Each day whose outcomes count, with the stored day before it, up to which they are that day's."""
    basis: str


def label_updates_due(manifests: Manifests, name: str, spec: OutcomeSpec) -> list[LabelUpdate]:
    """Those of days that have not had just this one."""
    label = without_format_hints(spec.as_label)
    alike = {
        d: m
        for d, m in manifests.items()
        if name in m.outcomes and without_format_hints(m.spec["labels"][name]) == label
    }
    times = {day: times_of(own) for day, own in alike.items() if TIME in own.columns}
    before, found = dict(zip(alike, [date.min, *alike], strict=False)), []
    for day in (day for day in times if alike[day].rows):
        first, last = closing_day_range(alike[day], spec.delay)
        if first > (through := min(last, max(alike))):
            continue
        start, stop = times[day][0] - spec.reach * (spec.touch == "first"), times[day][1] + spec.reach
        touches = [d for d, (earliest, latest) in times.items() if d <= last and latest >= start and earliest <= stop]
        arrivals = [(d, before[d]) for d in alike if d >= day and before[d] < through]
        parts = [alike[d].content_fingerprint for d in touches], [alike[d].outcomes[name].digest for d, _ in arrivals]
        fill, done = (
            LabelUpdate(day, through, touches, arrivals, fingerprint([through, *parts])),
            alike[day].outcomes[name],
        )
        expired = any(alike[d].expired_rows is not None for d in (*touches, *(d for d, _ in arrivals)))
        if fill.basis != done.basis and not (expired and done.through == through):  # it would be a worse one
            found.append(fill)
    return found


def days_needed_for_labels(manifests: Manifests, needed: Collection[date]) -> set[date]:
    """The days with rows that mature on a `needed` day or are yet to, and the days that their labels depend on."""
    closes = {
        day: closing_day_range(own, max(record.delay for record in own.outcomes.values()))[1]
        for day, own in manifests.items()
        if own.outcomes and own.rows
    }
    newest = max(manifests, default=date.min)
    first = min([*needed, *(day for day, last in closes.items() if last > newest)], default=date.max)
    return {day for day, last in closes.items() if last >= first}
