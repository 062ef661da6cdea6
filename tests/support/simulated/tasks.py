"""Two days of logs for rankers, with a signal for each kind of task, none of which a linear model can see."""

from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq

from tests.support.project import DAY1_START, DAY2, Project, nth_day

ROW_COUNT_BY_DAY = (20_000, 1000)  # of each day
HISTORY_LENGTH = 3
FEATURES = {
    "user": {"type": "id", "zch": {"size": 64}},
    "item": {"type": "id", "zch": {"size": 32, "buckets": 2}},
    "noise": {"type": "id", "num_buckets": 5},
    "price": {"type": "raw"},
    "seen": {"type": "history", "input": ["item", "price"], "by": "user", "length": HISTORY_LENGTH, "refresh": "event"},
}
LABELS = {
    "click": "clicked",  # the user and the item have the same parity
    "buy": "case when clicked then bought end",  # a low item at a high price, or a high item at a low one
    "again": "repeated",  # the user's history has the item
    "watch": "watched",  # a number, for regression
    "stars": "starred",  # one of three classes
}


def write_tasks(folder):
    """Writes the events and the pipeline file, and returns the project. It builds no store."""
    project = Project(folder)
    rng = np.random.default_rng(0)
    items_by_user = defaultdict(list)
    prices_by_user = defaultdict(list)

    def flip_a_tenth(labels):
        return labels ^ (rng.random(len(labels)) < 0.1)

    for day_index, row_count in enumerate(ROW_COUNT_BY_DAY):
        users = rng.integers(10, size=row_count)
        items = rng.integers(10, size=row_count)
        prices = rng.normal(size=row_count).round(2)
        seen_items = []
        seen_prices = []
        for user, item, price in zip(users, items, prices, strict=True):
            seen_items.append(items_by_user[user][-HISTORY_LENGTH:])
            seen_prices.append(prices_by_user[user][-HISTORY_LENGTH:])
            items_by_user[user].append(int(item))
            prices_by_user[user].append(price)
        same_parity = users % 2 == items % 2
        project.write_events(
            nth_day(day_index),
            ts=DAY1_START + day_index * 86_400 + np.arange(row_count),
            user=users,
            item=items,
            noise=rng.integers(5, size=row_count),
            price=prices,
            clicked=flip_a_tenth(same_parity),
            bought=flip_a_tenth((prices > 0) == (items < 5)),
            repeated=flip_a_tenth(np.array([item in seen for item, seen in zip(items, seen_items, strict=True)])),
            watched=3.0 * same_parity + rng.normal(size=row_count) / 2,
            starred=same_parity * (1 + (items < 5)),
            # For scoring, where a request brings the user's latest history.
            seen_item=seen_items,
            seen_price=seen_prices,
        )
    return project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        labels=LABELS,
        features=FEATURES,
        model={"type": "deepfm", "tasks": ["click"]},
        train={"batch_size": 64, "embedding_l2": 0.001, "dense_optimizer": {"lr": 0.005}},
    )


def holdout_rows(project):
    """The raw rows of the second day, which training holds out."""
    return pq.read_table(project.folder / f"events/{DAY2}/part.parquet")
