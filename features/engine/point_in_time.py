"""Point-in-time values, as pure functions of a key's events. No row sees an event at or after its own time."""

from collections.abc import Iterator
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.days import day_span
from features.columns.ragged import concat_ranges
from features.operators.point_in_time.base import MIN_INT64, PointInTimeFeature
from features.operators.point_in_time.history import HistoryFeature
from features.runtime.compiled import compiled

MAX_LATENESS = timedelta(2)
"""Events are kept whole this far back. A row whose time is further behind its partition's day gets no value."""
MAX_VALUES_PER_BLOCK = 2**21


def lateness_horizon(day: date, zone: str) -> int:
    return day_span(day - MAX_LATENESS, zone)[0]


def counted_events(rows: pa.Table) -> pa.Table:
    """What is kept of rows that have `key`, `time`, `counted` and a payload."""
    payload = [name for name in rows.column_names if name in ("value", "count", "sum")]
    return rows.filter(rows["counted"]).select(["key", "time", *payload])


def empty_events(feature: PointInTimeFeature) -> pa.Table:
    payload = feature.event_payload([Column("", pa.array([], pa.string()))] * len(feature.input), 0)
    return pa.table(dict.fromkeys(("key", "time"), pa.array([], pa.int64())) | payload)


def sort_events(events: pa.Table) -> pa.Table:
    """By key and time. Events of one time stay in the order given, which is the source's."""
    return events.sort_by([("key", "ascending"), ("time", "ascending")]).combine_chunks()


def values_for_day(
    feature: PointInTimeFeature, earlier: pa.Table, rows: pa.Table, day: date, zone: str
) -> Iterator[pa.Array]:
    """The values of a day's rows, a stretch at a time, given the events of earlier days.

    Both are in the source's order.
    """
    keys, times = rows["key"].to_numpy(), rows["time"].to_numpy()
    events = earlier.filter(np.isin(earlier["key"].to_numpy(), keys))
    ranks = np.full(len(events), -1)
    if feature.refresh == "event":
        events = pa.concat_tables([events, counted_events(rows)])
        ranks = np.append(ranks, np.flatnonzero(rows["counted"].to_numpy()))
    events = sort_events(events.append_column("rank", pa.array(ranks)))

    own_ranks = np.arange(len(rows)) if feature.ties == "source_order" else np.full(len(rows), MIN_INT64)
    starts, stops = _seen(feature, events, np.array(events["rank"]), keys, times, own_ranks, day, zone)
    # A key with a million events has a million histories, which need not be in memory together.
    size = max(1, MAX_VALUES_PER_BLOCK // feature.length if isinstance(feature, HistoryFeature) else len(rows))
    for first in range(0, max(1, len(rows)), size):
        yield feature.aggregate(events, starts[first : first + size], stops[first : first + size])


def events_for_keys(state: pa.Table, keys: np.ndarray) -> pa.Table:
    """Those of these keys. `state` is `in_order`, and is not scanned."""
    held, distinct = state["key"].to_numpy(), np.unique(keys)
    first, last = np.searchsorted(held, distinct), np.searchsorted(held, distinct, "right")
    return state.take(concat_ranges(first, last - first))


def values_as_of(
    feature: PointInTimeFeature, state: pa.Table, keys: np.ndarray, times: np.ndarray, day: date, zone: str
) -> pa.Array:
    """The values for rows of `day` that leave no events themselves. `state` is `in_order`."""
    events = events_for_keys(state, keys)
    ranks, own_ranks = np.full(len(events), -1), np.full(len(keys), MIN_INT64)
    return feature.aggregate(events, *_seen(feature, events, ranks, keys, times, own_ranks, day, zone))


def _seen(
    feature: PointInTimeFeature,
    events: pa.Table,
    ranks: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    own_ranks: np.ndarray,
    day: date,
    zone: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Where the run of events that each row sees starts and stops. Ranks order the events and rows of one time."""
    order, keys = (np.array(events["key"]), np.array(events["time"]), ranks), np.array(keys)
    stops = count_events_before(*order, keys, np.array(times), own_ranks)
    starts = count_events_before(*order, keys, feature.window_starts(times, day, zone), np.full(len(keys), MIN_INT64))
    return np.minimum(starts, stops), stops


def scatter_values(found: list[pa.Array], rows: np.ndarray, count: int) -> pa.Array:
    """A value for each of `count` rows, from those `found` for some of them. The others get null."""
    places = np.full(count, -1)
    places[rows] = np.arange(len(rows))
    return pa.concat_arrays(found or [pa.nulls(0)]).take(pa.array(places, mask=places < 0))


def compact_events(feature: PointInTimeFeature, events: pa.Table, day: date, zone: str) -> pa.Table:
    """The least that later days need of the events up to `day`."""
    events, limit = sort_events(events), lateness_horizon(day + timedelta(1), zone)
    old = events["time"].to_numpy() < limit
    return sort_events(pa.concat_tables([feature.compact(events.filter(old), limit, zone), events.filter(~old)]))


@compiled
def count_events_before(
    keys: np.ndarray, times: np.ndarray, ranks: np.ndarray, key: np.ndarray, time: np.ndarray, rank: np.ndarray
) -> np.ndarray:
    """For each wanted (key, time, rank), how many of the sorted ones come before it."""
    found = np.empty(len(key), np.int64)
    for row in range(len(key)):
        low, high = 0, len(keys)
        while low < high:
            middle = (low + high) // 2
            if (keys[middle], times[middle], ranks[middle]) < (key[row], time[row], rank[row]):
                low = middle + 1
            else:
                high = middle
        found[row] = low
    return found
