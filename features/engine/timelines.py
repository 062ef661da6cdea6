"""Which of a timeline's events a row sees, and reading those events back from the store.

An event counts from its time, or from the start of its partition's day if it came late. So no later day adds one to
what a row sees, and in order of key and time a row's events are one run, however many days have been read.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from features.columns.days import day_span
from features.engine.point_in_time import count_events_before, counted_events, sort_events
from features.io.locations import Location
from features.operators.point_in_time.base import MIN_INT64, PointInTimeFeature
from features.operators.point_in_time.timeline import POINTER_FIELDS, Timeline
from features.runtime.errors import RecmillError
from features.store.chains import ChainFiles
from features.store.manifest import Manifest

POINTER_TYPE = pa.struct(dict.fromkeys(POINTER_FIELDS, pa.int64()))


def timeline_events(rows: pa.Table, day: date, zone: str) -> pa.Table:
    """The events among a day's rows, which are in the source's order."""
    events = counted_events(rows)
    times = np.maximum(events["time"].to_numpy(), day_span(day, zone)[0])
    return sort_events(events.set_column(1, "time", pa.array(times)))


def visible_until(feature: PointInTimeFeature, times: np.ndarray, day: date, zone: str) -> np.ndarray:
    """Rows of a day see the events from before this."""
    return np.minimum(times, day_span(day, zone)[feature.refresh == "event"])


def row_pointers(feature: PointInTimeFeature, rows: pa.Table, day: date, zone: str) -> pa.Array:
    """For each of a day's rows its key, its `until`, and how many events of just that time it sees too."""
    keys, times, counted = (np.array(rows[name]) for name in ("key", "time", "counted"))
    limits, ties = visible_until(feature, times, day, zone), np.zeros(len(rows), np.int64)
    if feature.refresh == "event" and feature.ties == "source_order":
        ranks, known = np.flatnonzero(counted), np.maximum(times, day_span(day, zone)[0])
        ranks = ranks[np.lexsort((known[ranks], keys[ranks]))]
        events = keys[ranks], known[ranks], ranks, keys, limits
        ties = count_events_before(*events, np.arange(len(rows))) - count_events_before(
            *events, np.full(len(rows), MIN_INT64)
        )
    return pa.StructArray.from_arrays([keys, limits, ties], POINTER_FIELDS)


def read_stored_events(
    root: Location, manifests: Mapping[date, Manifest], days: Sequence[date], timeline: Timeline, parts: int, zone: str
) -> Iterator[tuple[int | None, pa.Table]]:
    """What the rows of these days see, a file at a time: `key`, `time` and a column for each field.

    With a snapshot's first file comes a time. Earlier files' events from then on are to be dropped, as it has them.
    """
    files = {name: ChainFiles(root / "past" / name) for name in timeline.features}
    wanted: list[tuple[str, int, int | None]] = []
    last: date | None = None
    for day in days:
        chain, *others = (own.chain if (own := manifests[day].past.get(name)) else [] for name in files)
        if not chain or any(own != chain for own in others):
            raise RecmillError(f"{day} lacks the events of {timeline.name}. Run recmill fg with --rebuild.")
        for link in (link for link in chain if not last or link[:10] > str(last)):
            cut = day_span(last + timedelta(1), zone)[0] if last and link == chain[0] else None
            wanted += [(link, part, cut) for part in range(parts)]
        last = day

    def read(link: str, part: int, cut: int | None) -> tuple[int | None, pa.Table]:
        events = files[timeline.time_feature].read_link(link, part)
        for name in timeline.fields:
            events = events.append_column(name, files[name].read_link(link, part, ["value"])["value"])
        return (
            (None, events) if cut is None else (None if part else cut, events.filter(events["time"].to_numpy() >= cut))
        )

    with ThreadPoolExecutor(16 if root.scheme else 1) as pool:
        for first in range(0, len(wanted), 16):
            yield from pool.map(read, *zip(*wanted[first : first + 16], strict=True))
