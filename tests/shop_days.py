"""Days of logs with a planted signal, and ways to spoil one."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.project import DAY_ROWS, MIDNIGHT, Project, nth


def write_day(project, number, rng=None):
    """A click needs the user's and the item's kinds to match, which no linear model can see. Each day has newcomers."""
    rng = rng or np.random.default_rng(number)
    user, item = rng.integers(40, size=DAY_ROWS) + 6 * number, rng.integers(20, size=DAY_ROWS)
    return project.day(
        nth(number),
        ts=MIDNIGHT + number * 86_400 + rng.integers(86_400, size=DAY_ROWS),
        user=pa.array(user + 2**53, mask=rng.random(DAY_ROWS) < 0.02),
        item=[f"{n:02d}" for n in item],
        price=pa.array(rng.random(DAY_ROWS), mask=rng.random(DAY_ROWS) < 0.1),
        clicked=rng.random(DAY_ROWS) < np.where(user % 2 == item % 2, 0.9, 0.1),
    )


def planted(folder):
    Path(folder).mkdir(exist_ok=True)
    project, rng = Project(folder), np.random.default_rng(0)
    for number in range(4):
        write_day(project, number, rng)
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
    """Gives a function that puts the day's file right again."""
    path = project.folder / f"events/{day}/part.parquet"
    pq.write_table(change(sound := pq.read_table(path)), path)
    return lambda: pq.write_table(sound, path)


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def shuffled_labels(table):
    return with_column(table, "clicked", table["clicked"].take(np.random.default_rng(0).permutation(len(table))))


def half_the_rows(table):
    return table[: len(table) // 2]
