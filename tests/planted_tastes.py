"""Four days of simulated logs, in which each user clicks the items of one shelf, and low ids more than high ones."""

import numpy as np
import pyarrow.parquet as pq

from tests.project import MIDNIGHT, Project, nth

USERS, ITEMS, LISTED, SHELVES, ROWS, HISTORY = 48, 120, 126, 6, 1200, 4
"""The table lists a few items that no event has. Item 119 is missing from it."""
FEATURES = {
    "user": {"type": "id", "zch": {"size": 128, "buckets": 2}},
    "item": {"type": "id", "zch": {"size": 256, "buckets": 2}},
    "shelf": {"type": "id", "hash_bucket_size": 97},
    "weight": {"type": "raw"},
    "colours": {"type": "id", "separator": "|", "pooling": "mean", "hash_bucket_size": 11},  # only events tell these
    "hour": {"type": "raw"},
    "seen": {"type": "history", "input": "item", "by": "user", "where": "click = 1", "length": HISTORY},
    "views": {"type": "count", "by": "item", "normalizer": "log1p"},
}


def sku(number):
    return f"sku-{number}"


def planted_tastes(folder):
    project, rng = Project(folder), np.random.default_rng(0)
    for day in range(4):
        user, liked = rng.integers(USERS, size=ROWS) + 4 * day, rng.random(ROWS) < 0.5
        shelf = np.where(liked, user % SHELVES, rng.integers(SHELVES, size=ROWS))
        item = (rng.random(ROWS) ** 2 * ITEMS / SHELVES).astype(int) * SHELVES + shelf
        project.day(
            nth(day),
            ts=MIDNIGHT + day * 86_400 + np.arange(ROWS),
            user=[None if n % 97 == 0 else int(own) for n, own in enumerate(user)],
            item=[None if n % 89 == 0 else sku(own) for n, own in enumerate(item)],
            colours=["|".join(rng.choice(["red", "green", "blue"], rng.integers(3))) for _ in item],
            hour=rng.random(ROWS).round(2) / 10,
            clicked=liked,
        )
    listed = [n for n in range(LISTED) if n != ITEMS - 1]
    table = {"shelf": [f"s{n % SHELVES}" for n in listed], "weight": [n % 5 / 50 for n in listed]}
    project.write("items.parquet", {"item": list(map(sku, listed))} | table)
    return project.configure(
        source={"path": "events/{dt}", "time": "ts", "joins": [{"path": "items.parquet", "key": "item"}]},
        features=FEATURES,
        catalogue={"item": "item", "features": ["shelf", "weight", "colours"], "parts": 2},
        retrieval={"user": "user", "features": ["hour", "seen"], "k": [5, 20], "exclude_seen": True},
        model={"type": "dssm", "embedding_dim": 8, "hidden": [8]},
        train={"batch_size": 32, "score_days": False},
    )


def events(project, *days):
    return [row for day in days for row in pq.read_table(project.folder / f"events/{day}/part.parquet").to_pylist()]
