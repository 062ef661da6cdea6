"""Computes point-in-time values as pure functions of a key's events. No row sees an event at or after its own time.

Events are a table of `key`, `time` (in microseconds) and the feature's payload columns. Rows have the same columns, and
`counted`, which marks the rows that are also events for later rows. Once events are sorted by key and time, the events
that a row sees are one contiguous run, which a binary search finds. A rank orders the events and rows that have the
same key and time.
"""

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
"""Events this recent are not compacted. A row whose time is earlier than its partition's day by more gets no value."""
MAX_VALUES_PER_BLOCK = 2**21


def lateness_horizon(day: date, zone: str) -> int:
    """Returns the earliest time at which a row of `day` still gets point-in-time values."""
    return day_span(day - MAX_LATENESS, zone)[0]


def eligible_events(rows: pa.Table) -> pa.Table:
    """Returns, as events, the rows that the feature takes into account. The column `counted` marks them."""
    payload = [name for name in rows.column_names if name in ("value", "count", "sum")]
    return rows.filter(rows["counted"]).select(["key", "time", *payload])


def empty_events(feature: PointInTimeFeature) -> pa.Table:
    """Returns a table without rows that has the columns of the feature's events."""
    payload = feature.event_payload([Column("", pa.array([], pa.string()))] * len(feature.input), 0)
    return pa.table(dict.fromkeys(("key", "time"), pa.array([], pa.int64())) | payload)


def sort_events(events: pa.Table) -> pa.Table:
    """Sorts by key and time. Events of one time stay in the order given, which is the source's."""
    return events.sort_by([("key", "ascending"), ("time", "ascending")]).combine_chunks()


def values_for_day(
    feature: PointInTimeFeature, earlier: pa.Table, rows: pa.Table, day: date, zone: str
) -> Iterator[pa.Array]:
    """Yields the feature's values for a day's `rows`, in blocks. `earlier` has the events of earlier days.

    Both tables are in the source's order.
    """
    keys = rows["key"].to_numpy()
    events = earlier.filter(np.isin(earlier["key"].to_numpy(), keys))
    event_ranks = np.full(len(events), -1)
    if feature.refresh == "event":
        events = pa.concat_tables([events, eligible_events(rows)])
        event_ranks = np.append(event_ranks, np.flatnonzero(rows["counted"].to_numpy()))
    events = sort_events(events.append_column("rank", pa.array(event_ranks)))

    row_ranks = np.arange(len(rows)) if feature.ties == "source_order" else np.full(len(rows), MIN_INT64)
    times = rows["time"].to_numpy()
    starts, stops = _visible_runs(feature, events, np.array(events["rank"]), keys, times, row_ranks, day, zone)
    # A key with a million events has a million histories, which need not be in memory together.
    block_rows = max(1, MAX_VALUES_PER_BLOCK // feature.length if isinstance(feature, HistoryFeature) else len(rows))
    for first in range(0, max(1, len(rows)), block_rows):
        yield feature.aggregate(events, starts[first : first + block_rows], stops[first : first + block_rows])


def events_for_keys(sorted_events: pa.Table, keys: np.ndarray) -> pa.Table:
    """Returns the events of these keys, without scanning the others."""
    event_keys = sorted_events["key"].to_numpy()
    distinct = np.unique(keys)
    starts = np.searchsorted(event_keys, distinct)
    stops = np.searchsorted(event_keys, distinct, "right")
    return sorted_events.take(concat_ranges(starts, stops - starts))


def values_as_of(
    feature: PointInTimeFeature, sorted_events: pa.Table, keys: np.ndarray, times: np.ndarray, day: date, zone: str
) -> pa.Array:
    """Returns the values for rows of `day` that are not events themselves, such as those of a request."""
    events = events_for_keys(sorted_events, keys)
    event_ranks = np.full(len(events), -1)
    row_ranks = np.full(len(keys), MIN_INT64)
    return feature.aggregate(events, *_visible_runs(feature, events, event_ranks, keys, times, row_ranks, day, zone))


def scatter_values(blocks: list[pa.Array], row_indices: np.ndarray, row_count: int) -> pa.Array:
    """Returns `row_count` values: the blocks' values go to `row_indices`, and all other rows are null."""
    indices = np.full(row_count, -1)
    indices[row_indices] = np.arange(len(row_indices))
    return pa.concat_arrays(blocks or [pa.nulls(0)]).take(pa.array(indices, mask=indices < 0))


def compact_events(feature: PointInTimeFeature, events: pa.Table, day: date, zone: str) -> pa.Table:
    """Returns the events up to `day`, sorted, with old events reduced to the minimum that later days need."""
    events = sort_events(events)
    horizon = lateness_horizon(day + timedelta(1), zone)
    is_old = events["time"].to_numpy() < horizon
    old_events = feature.compact(events.filter(is_old), horizon, zone)
    return sort_events(pa.concat_tables([old_events, events.filter(~is_old)]))


def _visible_runs(
    feature: PointInTimeFeature,
    events: pa.Table,
    event_ranks: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    row_ranks: np.ndarray,
    day: date,
    zone: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (starts, stops): row i sees `events[starts[i]:stops[i]]`."""
    # Copies, since numba would compile the search again for Arrow's read-only arrays.
    event_order = np.array(events["key"]), np.array(events["time"]), event_ranks
    keys = np.array(keys)
    stops = count_events_before(*event_order, keys, np.array(times), row_ranks)
    starts = count_events_before(
        *event_order, keys, feature.window_starts(times, day, zone), np.full(len(keys), MIN_INT64)
    )
    return np.minimum(starts, stops), stops


@compiled
def count_events_before(
    event_keys: np.ndarray,
    event_times: np.ndarray,
    event_ranks: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    ranks: np.ndarray,
) -> np.ndarray:
    """For each (key, time, rank), returns how many of the sorted events come before it."""
    counts = np.empty(len(keys), np.int64)
    for row in range(len(keys)):
        low = 0
        high = len(event_keys)
        while low < high:
            middle = (low + high) // 2
            if (event_keys[middle], event_times[middle], event_ranks[middle]) < (keys[row], times[row], ranks[row]):
                low = middle + 1
            else:
                high = middle
        counts[row] = low
    return counts
