"""Staleness against a model that keeps, for each day, the very events that it was built from."""

from datetime import date, timedelta

import numpy as np
import pytest

from features.columns.days import Days
from features.store.manifest import JobRecord, Manifest, PointInTimeRecord
from features.store.staleness import days_to_refresh, stale_days, with_lineage

FIRST_DAY = date(2025, 1, 1)


class SimulatedStore:
    """A store whose times are day numbers.

    `versions` has a number for each day's events, which changes when they do. `states` has, for each built day, the
    versions of the days that it was built from.
    """

    def __init__(self, window):
        self.window = window
        self.manifests = {}
        self.versions = {}
        self.states = {}
        self.serial = 0

    def build(self, day_number):
        day = FIRST_DAY + timedelta(day_number)
        self.serial += 1
        previous_day = max((other for other in self.states if other < day_number), default=None)
        self.states[day_number] = self.states.get(previous_day, {}) | {day_number: self.versions[day_number]}
        events = str(self.versions[day_number])
        record = PointInTimeRecord(
            chain=[], fingerprint="", events=events, latest=day_number, reach=day_number - self.window
        )
        manifest = Manifest.model_construct(
            day=day, past={"f": record}, expired_rows=None, job=JobRecord(serial=self.serial)
        )
        self.manifests = dict(sorted((self.manifests | {day: with_lineage(manifest, self.manifests)}).items()))

    def wrong_days(self):
        """The days that were built from an outdated version of a day within their window."""
        return [
            FIRST_DAY + timedelta(day_number)
            for day_number, state in sorted(self.states.items())
            if any(
                state.get(other) != self.versions.get(other)
                for other in self.versions
                if 0 < day_number - other <= self.window
            )
        ]


@pytest.mark.parametrize("window", [1, 3, 1000])
@pytest.mark.parametrize("seed", range(10))
def test_just_the_days_with_wrong_values_are_stale_and_a_refresh_mends_them(seed, window):
    store = SimulatedStore(window)
    rng = np.random.default_rng(seed)
    wrong_day_count = 0
    for step in range(80):
        day_number = int(rng.integers(14))
        if day_number not in store.versions or rng.random() < 0.5:
            store.versions[day_number] = step
        store.build(day_number)
        assert list(stale_days(store.manifests)) == store.wrong_days()
        wrong_day_count += len(store.wrong_days())
        if step % 10 == 9:
            days = Days(FIRST_DAY + timedelta(int(rng.integers(8))) if step < 70 else None, None)
            for day in days_to_refresh(store.manifests, days):
                store.build((day - FIRST_DAY).days)
            assert days_to_refresh(store.manifests, days) == []
    assert wrong_day_count > 20
    assert store.wrong_days() == []
