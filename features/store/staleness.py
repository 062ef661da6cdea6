"""Which days have point-in-time values that a backfill has outdated.

This follows from the manifests alone, so no crash can lose a mark. A day's state lacks a change if the change was
committed after it, or if the state that it went on from lacked it. The day is stale if its rows look back that far.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date

from features.columns.days import Days
from features.store.manifest import EventChange, Manifest, PointInTimeRecord

PlannedChanges = Mapping[str, Sequence[EventChange]]
"""By feature, changes that a job is about to make."""


def _furthest(changes: Sequence[EventChange | None]) -> EventChange | None:
    return max(filter(None, changes), key=lambda change: change.until, default=None)


def _lacked(
    manifests: Mapping[date, Manifest], name: str, foreseen: Sequence[EventChange] = ()
) -> Iterator[tuple[date, PointInTimeRecord, EventChange | None]]:
    """For each day, of the changes that its state lacks, the one with the latest event."""
    made, newest = list[EventChange](), 0
    for day, manifest in manifests.items():
        if record := manifest.past.get(name):
            serial = manifest.job.serial
            later = [change for change in made if change.serial > serial] if newest > serial else []
            yield day, record, _furthest([record.lacks, *later, *(each for each in foreseen if each.day < day)])
            if record.change:
                made.append(record.change)
                newest = max(newest, record.change.serial)


def _reaches(record: PointInTimeRecord, change: EventChange | None) -> bool:
    return change is not None and record.reach is not None and change.until >= record.reach


def _features(manifests: Mapping[date, Manifest]) -> list[str]:
    return list(dict.fromkeys(name for manifest in manifests.values() for name in manifest.past))


def stale_days(manifests: Mapping[date, Manifest], foreseen: PlannedChanges | None = None) -> dict[date, str]:
    """Each with the reason."""
    found = dict[date, str]()
    for name in _features(manifests):
        for day, record, change in _lacked(manifests, name, (foreseen or {}).get(name, ())):
            if change and _reaches(record, change):
                found.setdefault(day, f"{name} does not see the change to {change.day}")
    return dict(sorted(found.items()))


def days_to_refresh(
    manifests: Mapping[date, Manifest], days: Days, foreseen: PlannedChanges | None = None, fixed: Collection[date] = ()
) -> list[date]:
    """Those of `days` to build again, in order, so as to mend every one of them that can be mended.

    That takes in the days through which a stale day's state comes. It leaves out a day whose state would still come
    from one that lacks the change: one that is before `days`, has expired, or is `fixed` as its source is gone.
    """
    chosen = set[date]()
    for name in _features(manifests):
        run, inherited = list[tuple[date, PointInTimeRecord, EventChange | None]](), None
        for day, record, change in _lacked(manifests, name, (foreseen or {}).get(name, ())):
            if day in days and day not in fixed and manifests[day].expired_rows is None:
                run.append((day, record, change))
            else:
                chosen.update(_needed(run, inherited))
                run, inherited = [], change
        chosen.update(_needed(run, inherited))
    return sorted(chosen)


def _needed(
    run: Sequence[tuple[date, PointInTimeRecord, EventChange | None]], inherited: EventChange | None
) -> Iterator[date]:
    mended: PointInTimeRecord | None = None  # of the stale days from here on, the one that looks furthest back
    for day, record, change in reversed(run):
        if _reaches(record, change) and not _reaches(record, inherited):
            mended = min(mended or record, record, key=lambda each: each.reach or 0)
        if mended and _reaches(mended, change):
            yield day


def with_lineage(manifest: Manifest, stored: Mapping[date, Manifest]) -> Manifest:
    """Notes in a manifest, just before it is committed, what it changes and what it lacks."""
    day, records = manifest.day, {}
    before = max((each for each in stored if each < day), default=None)
    for name, record in manifest.past.items():
        old = stored[day].past.get(name) if day in stored else None
        change = old.change if old else None
        if record.events != (old.events if old else None):
            times = [record.latest, old and old.latest, change and change.until]
            known = [time for time in times if isinstance(time, int)]
            change = EventChange(day=day, serial=manifest.job.serial, until=max(known)) if known else None
        lacks = next((lacked for each, _, lacked in _lacked(stored, name) if each == before), None)
        records[name] = record.model_copy(update={"change": change, "lacks": lacks})
    return manifest.model_copy(update={"past": records})
