"""Requests to the models that are trained on the plays of listens.py.

CONTEXT is one user's part of a request, with timelines, and CANDIDATES has the item's part for every track.
"""

import numpy as np

from tests.support.project import DAY1_START
from tests.support.simulated.listens import GENRE_COUNT, ROWS_PER_DAY, TRACK_COUNT, simulate_plays, with_timelines

PLAYS = simulate_plays()
HOLDOUT_REQUESTS = with_timelines(PLAYS, 3 * ROWS_PER_DAY)
TOMORROW = DAY1_START + 4 * 86_400  # the start of the day after the last
UNKNOWN_USER = {"user": "a stranger", "volume": 0} | {key: [] for key in HOLDOUT_REQUESTS[0] if key.startswith("seen_")}
CANDIDATES = [{"item": f"t{track}", "genre": f"g{track % GENRE_COUNT}", "tags": "a"} for track in range(TRACK_COUNT)]
CONTEXT = {key: value for key, value in HOLDOUT_REQUESTS[50].items() if key not in CANDIDATES[0]}


def scores(model, rows):
    return model.predict(rows)["score"].to_numpy()


def without_loved_timeline(row):
    """Drops the timeline `loved`, which is daily, so the model can look it up. A request must always supply `seen`."""
    return {key: value for key, value in row.items() if not key.startswith("loved_")}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)
