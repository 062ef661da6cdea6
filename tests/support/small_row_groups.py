"""Stores whose row groups are tiny, so that a few thousand rows are read as a large day is."""

from functools import partial

import numpy as np
import pytest

from spark_jobs.feature_job import build_pass
from tests.support.project import Project, nth_day
from trainer.data import read_plan

GROUP_ROWS = 20
DAY_ROWS = 2611
"""That makes 131 row groups, of which the last is short."""


def use_small_windows(patch, group_rows=GROUP_ROWS):
    """Makes the reader take this many rows for a full row group."""
    patch.setattr(read_plan, "SHARD_ROWS", group_rows)


def build_with_small_groups(project, group_rows=GROUP_ROWS):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build_pass, "PartitionWriter", partial(build_pass.PartitionWriter, row_group_rows=group_rows))
        project.fg()
    return project


def write_many_groups(folder):
    """Builds two days. The feature `n` numbers the rows, and `item` and `seen` share a ZCH table."""
    project, rng = Project(folder), np.random.default_rng(0)
    for day in range(2):
        project.write_events(
            nth_day(day),
            n=np.arange(DAY_ROWS) + DAY_ROWS * day,
            user=rng.integers(900, size=DAY_ROWS) + 400 * day,
            item=rng.zipf(1.3, DAY_ROWS) % 700,
            seen=[list(map(str, rng.integers(700, size=rng.integers(4)))) for _ in range(DAY_ROWS)],
            tab=rng.integers(5, size=DAY_ROWS),
        )
    features = {
        "n": {"type": "raw", "normalizer": "log1p"},
        "user": {"type": "id", "zch": {"size": 1001, "buckets": 7}},
        "item": {"type": "id", "zch": {"size": 1000}, "embedding_name": "items"},
        "seen": {"type": "id", "zch": {"size": 1000}, "embedding_name": "items", "pooling": "mean"},
        "tab": {"type": "id", "num_buckets": 5},
    }
    return build_with_small_groups(project.configure(features=features, train={"batch_size": 200}))
