"""Four days of logs for retrieval models. Each user clicks the items of one shelf, and low ids more than high ones."""

import numpy as np
import pyarrow.parquet as pq

from tests.support.project import DAY1_START, Project, nth_day

USERS_PER_DAY = 48  # on each day; four leave and four arrive overnight
ITEMS_WITH_EVENTS = 120
CATALOGUE_SIZE = 126  # the side table's ids go up to this, so some have no event. Item 119 is missing from it.
SHELF_COUNT = 6
ROWS_PER_DAY = 1200  # of each day
HISTORY_LENGTH = 4  # the length of the feature `seen`
FEATURES = {
    "user": {"type": "id", "zch": {"size": 128, "buckets": 2}},
    "item": {"type": "id", "zch": {"size": 256, "buckets": 2}},
    "shelf": {"type": "id", "hash_bucket_size": 97},
    "weight": {"type": "raw"},
    "colours": {"type": "id", "separator": "|", "pooling": "mean", "hash_bucket_size": 11},  # only events have these
    "hour": {"type": "raw"},
    "seen": {"type": "history", "input": "item", "by": "user", "where": "click = 1", "length": HISTORY_LENGTH},
    "views": {"type": "count", "by": "item", "normalizer": "log1p"},
}
# The overrides that some models need beside their type.
MODEL_OVERRIDES = {"tdm": ["model.depth=4", "model.beam=16", "model.dropout=0.05"], "ranker": ["model={type: deepfm}"]}


def sku(number):
    """An item's raw id."""
    return f"sku-{number}"


def write_tastes(folder):
    """Writes the events, a side table and the pipeline file, and returns the project. It builds no store."""
    project = Project(folder)
    rng = np.random.default_rng(0)
    for day in range(4):
        users = rng.integers(USERS_PER_DAY, size=ROWS_PER_DAY) + 4 * day
        clicked = rng.random(ROWS_PER_DAY) < 0.5
        shelves = np.where(clicked, users % SHELF_COUNT, rng.integers(SHELF_COUNT, size=ROWS_PER_DAY))
        items = (rng.random(ROWS_PER_DAY) ** 2 * ITEMS_WITH_EVENTS / SHELF_COUNT).astype(int) * SHELF_COUNT + shelves
        project.write_events(
            nth_day(day),
            ts=DAY1_START + day * 86_400 + np.arange(ROWS_PER_DAY),
            user=[None if row % 97 == 0 else int(user) for row, user in enumerate(users)],
            item=[None if row % 89 == 0 else sku(item) for row, item in enumerate(items)],
            colours=["|".join(rng.choice(["red", "green", "blue"], rng.integers(3))) for _ in items],
            hour=rng.random(ROWS_PER_DAY).round(2) / 10,
            clicked=clicked,
        )
    listed = [item for item in range(CATALOGUE_SIZE) if item != ITEMS_WITH_EVENTS - 1]
    side_table = {
        "item": [sku(item) for item in listed],
        "shelf": [f"s{item % SHELF_COUNT}" for item in listed],
        "weight": [item % 5 / 50 for item in listed],
    }
    project.write("items.parquet", side_table)
    return project.configure(
        source={"path": "events/{dt}", "time": "ts", "joins": [{"path": "items.parquet", "key": "item"}]},
        features=FEATURES,
        catalogue={"item": "item", "features": ["shelf", "weight", "colours"], "parts": 2},
        retrieval={"user": "user", "features": ["hour", "seen"], "k": [5, 20], "exclude_seen": True},
        model={"type": "dssm", "embedding_dim": 8, "hidden": [8]},
        train={"batch_size": 32, "score_days": False},
    )


def raw_events(project, *days):
    """Returns the raw rows of these days, as dicts."""
    return [row for day in days for row in pq.read_table(project.folder / f"events/{day}/part.parquet").to_pylist()]
