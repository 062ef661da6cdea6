"""Requests to the models that are trained on listens.py's plays."""

import numpy as np

from tests.support.project import MIDNIGHT
from tests.support.simulated.listens import GENRES, ROWS, TRACKS, plays, with_timelines

PLAYS = plays()
HOLDOUT = with_timelines(PLAYS, 3 * ROWS)
TOMORROW = MIDNIGHT + 4 * 86_400  # the start of the day after the last
STRANGER = {"user": "a stranger", "volume": 0} | {key: [] for key in HOLDOUT[0] if key.startswith("seen_")}
CANDIDATES = [{"item": f"t{track}", "genre": f"g{track % GENRES}", "tags": "a"} for track in range(TRACKS)]
CONTEXT = {key: value for key, value in HOLDOUT[50].items() if key not in CANDIDATES[0]}


def scores(model, rows):
    return model.predict(rows)["score"].to_numpy()


def without_loved(row):
    """That timeline is daily, so the model can look it up. A request must bring `seen`."""
    return {key: value for key, value in row.items() if not key.startswith("loved_")}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)
