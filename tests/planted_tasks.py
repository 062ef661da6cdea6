"""Two days of simulated logs with a signal for each kind of task, none of which a linear model can see."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import recmill
from tests.project import DAY2, MIDNIGHT, Project, nth

ROWS, HISTORY = (20_000, 1000), 3
FEATURES = {
    "user": {"type": "id", "zch": {"size": 64}},
    "item": {"type": "id", "zch": {"size": 32, "buckets": 2}},
    "noise": {"type": "id", "num_buckets": 5},
    "price": {"type": "raw"},
    "seen": {"type": "history", "input": ["item", "price"], "by": "user", "length": HISTORY, "refresh": "event"},
}
LABELS = {
    "click": "clicked",  # the user's and the item's kinds match
    "buy": "case when clicked then bought end",  # a dear item of one kind, or a cheap one of the other
    "again": "repeated",  # the user's history has the item
    "watch": "watched",
    "stars": "starred",
}


def planted_tasks(folder):
    project, rng, pasts = Project(folder), np.random.default_rng(0), {}

    def mostly(truth):
        return truth ^ (rng.random(len(truth)) < 0.1)

    for number, rows in enumerate(ROWS):
        user, item, price = rng.integers(10, size=rows), rng.integers(10, size=rows), rng.normal(size=rows).round(2)
        before = []
        for row in range(rows):
            before.append(pasts.setdefault(user[row], [])[-HISTORY:])
            pasts[user[row]].append((int(item[row]), price[row]))
        match, items = user % 2 == item % 2, [[each for each, _ in own] for own in before]
        project.day(
            nth(number),
            ts=MIDNIGHT + number * 86_400 + np.arange(rows),
            user=user,
            item=item,
            noise=rng.integers(5, size=rows),
            price=price,
            clicked=mostly(match),
            bought=mostly((price > 0) == (item < 5)),
            repeated=mostly(np.array([own in past for own, past in zip(item, items, strict=True)])),
            watched=3.0 * match + rng.normal(size=rows) / 2,
            starred=match * (1 + (item < 5)),
            # For scoring, where a row brings its own fresh history.
            seen_item=items,
            seen_price=[[each for _, each in own] for own in before],
        )
    return project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        labels=LABELS,
        features=FEATURES,
        model={"type": "deepfm", "tasks": ["click"]},
        train={"batch_size": 64, "embedding_l2": 0.001, "dense_optimizer": {"lr": 0.005}},
    )


def holdout_rows(project):
    return pq.read_table(project.folder / f"events/{DAY2}/part.parquet")


def model_of(project, result, name="test", **options):
    return recmill.load_model(f"models:/{name}/{result['version']}", project.load().tracking_uri, **options)


def assert_scores_alike(ours, theirs, tolerance=1e-5):
    """In every column of scores that `ours` has."""
    assert ours.column_names
    for name in ours.column_names:
        np.testing.assert_allclose(*(pa.table(own)[name].to_pylist() for own in (ours, theirs)), atol=tolerance, rtol=0)
