"""Staleness against a model that keeps, for each day, the very events that it was built from."""

from datetime import date, timedelta

import numpy as np
import pytest

from features.columns.days import Days
from features.store.manifest import JobRecord, Manifest, PointInTimeRecord
from features.store.staleness import days_to_refresh, stale_days, with_lineage

FIRST = date(2025, 1, 1)


class History:
    """Times are numbers of days. Each version of a day's events is a new number."""

    def __init__(self, window):
        self.window, self.stored, self.versions, self.states, self.serial = window, {}, {}, {}, 0

    def build(self, number):
        day, self.serial = FIRST + timedelta(number), self.serial + 1
        before = max((each for each in self.states if each < number), default=None)
        self.states[number] = self.states.get(before, {}) | {number: self.versions[number]}
        events = str(self.versions[number])
        record = PointInTimeRecord(chain=[], fingerprint="", events=events, latest=number, reach=number - self.window)
        manifest = Manifest.model_construct(
            day=day, past={"f": record}, expired_rows=None, job=JobRecord(serial=self.serial)
        )
        self.stored = dict(sorted((self.stored | {day: with_lineage(manifest, self.stored)}).items()))

    def wrong(self):
        return [
            FIRST + timedelta(number)
            for number, state in sorted(self.states.items())
            if any(state.get(n) != own for n, own in self.versions.items() if number - self.window <= n < number)
        ]


@pytest.mark.parametrize("window", [1, 3, 1000])
@pytest.mark.parametrize("seed", range(10))
def test_just_the_days_with_wrong_values_are_stale_and_a_refresh_mends_them(seed, window):
    history, rng, met = History(window), np.random.default_rng(seed), 0
    for step in range(80):
        number = int(rng.integers(14))
        if number not in history.versions or rng.random() < 0.5:
            history.versions[number] = step
        history.build(number)
        assert list(stale_days(history.stored)) == history.wrong()
        met += len(history.wrong())
        if step % 10 == 9:
            days = Days(FIRST + timedelta(int(rng.integers(8))) if step < 70 else None, None)
            for day in days_to_refresh(history.stored, days):
                history.build((day - FIRST).days)
            assert days_to_refresh(history.stored, days) == []
    assert met > 20
    assert history.wrong() == []
