"""A shop's logs: four days of clicks with a signal to learn, and ways to spoil a day."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.support.project import DAY1_START, Project, nth_day

DAY_ROWS = 1503


def write_day(project, day_index, rng=None):
    """Writes a day of events, with some new users. Day 0 is DAY1.

    A click is likely if the user and the item have the same parity, which no linear model can learn.
    """
    rng = rng or np.random.default_rng(day_index)
    user = rng.integers(40, size=DAY_ROWS) + 6 * day_index
    item = rng.integers(20, size=DAY_ROWS)
    return project.write_events(
        nth_day(day_index),
        ts=DAY1_START + day_index * 86_400 + rng.integers(86_400, size=DAY_ROWS),
        user=pa.array(user + 2**53, mask=rng.random(DAY_ROWS) < 0.02),  # ids that a float cannot hold
        item=[f"{n:02d}" for n in item],
        price=pa.array(rng.random(DAY_ROWS), mask=rng.random(DAY_ROWS) < 0.1),
        clicked=rng.random(DAY_ROWS) < np.where(user % 2 == item % 2, 0.9, 0.1),
    )


def write_shop(folder):
    """Writes the events, a side table and the pipeline file, and returns the project. It builds no store."""
    Path(folder).mkdir(exist_ok=True)
    project = Project(folder)
    rng = np.random.default_rng(0)
    for day_index in range(4):
        write_day(project, day_index, rng)
    project.write("items.csv", "item,tags\n" + "".join(f"{n:02d},{'|'.join('abc'[: n % 3])}\n" for n in range(18)))
    return project.configure(
        source={"path": "events/{dt}", "time": "ts", "joins": [{"path": "items.csv", "key": "item"}]},
        features={
            "user": {"type": "id", "zch": {"size": 56, "buckets": 2}},
            "items": {"type": "id", "input": "item", "zch": {"size": 64, "min_count": 2}},
            "tags": {"type": "id", "separator": "|", "hash_bucket_size": 16},
            "price": {"type": "raw", "normalizer": "log1p"},
        },
        train={"batch_size": 64, "embedding_l2": 0.001, "dense_optimizer": {"lr": 0.01}},
    )


def spoil(project, day, change):
    """Replaces a day's raw table with `change(table)`. Returns a function that puts the original back."""
    path = project.folder / f"events/{day}/part.parquet"
    original = pq.read_table(path)
    pq.write_table(change(original), path)
    return lambda: pq.write_table(original, path)


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def shuffled_labels(table):
    return with_column(table, "clicked", table["clicked"].take(np.random.default_rng(0).permutation(len(table))))


def half_the_rows(table):
    return table[: len(table) // 2]


def write_experiment(shop, **sections):
    """Writes the pipeline file of `trial`, which trains a DLRM on two of the shop's features. Returns its path."""
    defaults = {
        "name": "trial",
        "features_from": "../pipeline.yaml",
        "features": ["user", "tags"],
        "model": {"type": "dlrm"},
        "train": shop.sections["train"],
        "tracking": {"uri": "sqlite:///../mlflow.db", "report": False},
    }
    return shop.write("trials/trial.yaml", yaml.safe_dump(defaults | sections))
