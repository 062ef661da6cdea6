"""Attributes each outcome, such as a purchase, to one touch: an earlier row that has the outcome's key."""

import numpy as np

from features.runtime.compiled import compiled

TOUCH_RECORD = np.dtype(
    [("key", np.int64), ("time", np.int64), ("day", np.int64), ("row_id", np.int64), ("place", np.int64)]
)
"""A row that may get an outcome. `day` is the day number on which it was logged. `place` is any number by which the
caller can find the stored row again."""
OUTCOME_RECORD = np.dtype([("key", np.int64), ("time", np.int64), ("day", np.int64), ("value", np.float64)])


def attribute_outcomes(
    touches: np.ndarray, outcomes: np.ndarray, window: int, first_touch: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the credited touches and their outcomes, as arrays of equal length. Unmatched outcomes are left out.

    A touch must have the outcome's key, be at most `window` microseconds before the outcome, and have been logged by
    the outcome's day. If several qualify, the last is taken, or the first if `first_touch` is set.
    """
    touches = touches[np.lexsort([touches[field] for field in ("row_id", "day", "time", "key")])]
    chosen = _find_touches(*_keys_times_and_days(touches), *_keys_times_and_days(outcomes), window, first_touch)
    return touches[chosen[chosen >= 0]], outcomes[chosen >= 0]


def _keys_times_and_days(records: np.ndarray) -> list[np.ndarray]:
    return [np.ascontiguousarray(records[field]) for field in ("key", "time", "day")]


@compiled
def _find_touches(
    touch_keys: np.ndarray,
    touch_times: np.ndarray,
    touch_days: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    days: np.ndarray,
    window: int,
    first_touch: bool,
) -> np.ndarray:
    """Returns the index of each outcome's touch, or -1. Touches are sorted by key and time."""
    chosen = np.full(len(keys), -1)
    for i, key in enumerate(keys):
        key_start = np.searchsorted(touch_keys, key)
        times_of_key = touch_times[key_start : np.searchsorted(touch_keys, key, "right")]
        start = key_start + np.searchsorted(times_of_key, times[i] - window)
        stop = key_start + np.searchsorted(times_of_key, times[i], "right")
        for step in range(stop - start):
            touch = start + step if first_touch else stop - 1 - step
            if touch_days[touch] <= days[i]:
                chosen[i] = touch
                break
    return chosen
