"""The rules of admission and eviction, on worked examples."""

from datetime import date

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from features.zch.policy import DayContext, ZchSpec
from tests.features.zch.simulation import after_day, counts_of, empty_state


def keys_with_rows_after(days, **options):
    """Returns the keys that have a row after these days, in a table with room for two."""
    spec = ZchSpec(size=3, max_load=1, **options)
    state = empty_state(spec)
    for day, keys in enumerate(days):
        state = after_day(spec, state, day, keys)
    return {key for key in state.rows["key"].tolist() if key >= 0}


@pytest.mark.parametrize(
    ("options", "days", "expected"),
    [
        ({}, [[1] * 9, [2], [3]], {2, 3}),
        ({}, [[1, 2], [1, 2] + [3] * 9], {1, 2}),
        ({"evict": "lfu"}, [[1] * 9, [2], [3]], {1, 3}),
        ({"evict": "lfu"}, [[1, 2], [1, 1, 2] + [3] * 9], {1, 3}),
        ({"evict": "lfu", "half_life": None}, [[1, 1, 2, 2], [3], [3]], {1, 2}),
        ({"evict": "lfu", "half_life": None}, [[1, 1, 1, 2, 2], [3], [3], [3]], {1, 3}),
        ({"evict": "lfu", "half_life": "1d"}, [[1] * 9 + [2] * 4, [], [3]], {1, 2}),
        ({"evict": "lfu", "half_life": "1d"}, [[1] * 9 + [2] * 4, [], [], [3]], {1, 3}),
        ({"evict": "distance_lfu"}, [[1] * 9 + [2] * 3, [], [3]], {1, 2}),
        ({"evict": "distance_lfu", "decay_exponent": 2}, [[1] * 9 + [2] * 3, [], [3]], {1, 3}),
        ({"evict": "ttl", "ttl": "2d"}, [[1, 2], [3] * 9], {1, 2}),
        ({"evict": "ttl", "ttl": "2d"}, [[1, 2], [2], [3]], {2, 3}),
        ({"ttl": "1d"}, [[1, 2], []], set()),
        ({"min_count": 3}, [[1, 2], [1], [1, 2]], {1}),
        ({"min_count": 3, "ttl": "1d"}, [[1, 1], [], [1]], set()),
        ({"min_mean_multiple": 1.5}, [[1, 2, 2, 3, 3, 3]], {3}),
    ],
)
def test_who_has_a_row_in_worked_examples(options, days, expected):
    assert keys_with_rows_after(days, **options) == expected


def test_each_event_has_the_stated_chance_and_the_draws_follow_seed_and_day():
    def admitted(day, events_per_key, seed=0):
        spec = ZchSpec(size=60_000, admit_probability=0.2, seed=seed)
        return np.isin(
            np.arange(20_000),
            after_day(spec, empty_state(spec), day, np.arange(20_000).repeat(events_per_key)).rows["key"],
        )

    first = admitted(0, 1)
    assert [first.mean(), admitted(0, 5).mean()] == pytest.approx([0.2, 1 - 0.8**5], abs=0.01)
    assert (first == admitted(0, 1)).all()
    assert [(first & other).mean() for other in (admitted(1, 1), admitted(0, 1, seed=1))] == pytest.approx(
        [0.04] * 2, abs=0.006
    )


def test_a_day_of_25_hours_is_one_day_old_at_most():
    start = 1_762_056_000 * 10**6  # of 2 November 2025 in New York
    records = counts_of(np.arange(3), start + np.array([-1, 0, 25 * 3600 * 10**6 - 1]))
    assert DayContext(date(2025, 11, 2), "America/New_York").ages(records).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evict": "ttl"}, "needs the time to live"),
        ({"ttl": 30}, 'expected whole days, such as 30d, not "30"'),
        ({"ttl": "12h"}, "expected whole days"),
        ({"half_life": "3d"}, "half_life is for `evict: lfu`"),
        ({"evict": "lfu", "decay_exponent": 2}, "decay_exponent is for `evict: distance_lfu`"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(RecmillError, match=message):
        ZchSpec.parse({"size": 8} | options)
