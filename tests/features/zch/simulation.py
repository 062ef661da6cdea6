"""Takes a ZCH table through days of made-up keys. Days are numbered from 1970-01-01."""

from datetime import date, timedelta

import numpy as np

from features.zch.counts import aggregate_counts
from features.zch.policy import DayContext
from features.zch.update import MapState, MapUpdater
from tests.features.zch.dict_table import DAY_MICROS


def empty_state(spec):
    return MapState.empty(spec.layout, range(spec.layout.buckets))


def day_of_keys(rng, day, population, event_count):
    """Returns the keys and times of a day's events. Keys are Zipf-distributed, and drift from day to day."""
    keys = (rng.zipf(1.3, event_count) % population + day * population // 8) * 0x9E3779B97F4A7C1 & (2**63 - 1)
    return keys, day * DAY_MICROS + rng.integers(5, size=event_count)


def counts_of(keys, times):
    return aggregate_counts(keys, np.ones(len(keys), np.int64), times)


def day_context(day, mean=0):
    return DayContext(date(1970, 1, 1) + timedelta(day), "UTC", mean)


def advance(spec, state, counts, context):
    """Returns the state after a day with these counts, and leaves `state` unchanged."""
    updater = MapUpdater(spec, MapState(state.buckets, state.rows.copy(), state.waiting))
    updater.advance(counts, context)
    return updater.state


def after_day(spec, state, day, keys, times=None):
    """Returns the state after a day with one event for each of `keys`, by default all at midnight."""
    keys = np.array(keys, np.int64)
    counts = counts_of(keys, np.full(len(keys), day * DAY_MICROS) if times is None else times)
    return advance(spec, state, counts, day_context(day, len(keys) / max(len(counts), 1)))
