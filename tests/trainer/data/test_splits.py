"""`train.split`: training, validation and test rows chosen at random or by each user's last events."""

import numpy as np
import pandas as pd
import pytest

from features.columns.days import Days
from tests.support.project import DAY1, DAY2
from tests.support.simulated.shop import DAY_ROWS
from trainer.config.segments import ReadOrder, TrainingPhase
from trainer.data.holdout import divide_by_split
from trainer.data.stored_rows import StoredRows


def split_row_ids(project, *overrides):
    """The sets of row ids for training, validation and the test."""
    pipeline, manifests = project.load(*overrides), project.store.manifests()
    division = divide_by_split(manifests, Days(), pipeline.split, {})
    rows = StoredRows(project.store, manifests, pipeline.data, "click")
    return [
        {row for table in rows.tables(segments, ["__row_id"]) for row in table["__row_id"].to_pylist()}
        for segments in (division.train, TrainingPhase(division.train, [], ReadOrder()).validation, division.holdout)
    ]


def test_a_random_split_puts_every_row_in_one_part_by_its_seed(shared_shop):
    split = "train.split={type: random, test: 0.2, validation: 0.1}"
    split_parts = split_row_ids(shared_shop, split)
    assert sorted(row for part in split_parts for row in part) == sorted(shared_shop.stored_columns()["__row_id"])
    assert [len(part) / 4 / DAY_ROWS for part in split_parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.015)
    assert (
        split_parts
        == split_row_ids(shared_shop, split, "train.seed=5")
        != split_row_ids(shared_shop, split, "train.split.seed=5")
    )


def test_the_last_events_of_each_user_are_held_out(project):
    rng = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        project.write_events(
            day,
            user=[None, *rng.integers(60, size=79).tolist()],
            ts=[f"{day} 0{h}:00" for h in rng.integers(3, size=80)],
        )
    project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        train={"split": {"type": "last_event", "by": "user", "validation": True}},
    ).fg()
    rows = pd.DataFrame(
        project.stored_columns() | {"user__key": list(map(str, project.stored_columns()["user__key"]))}
    ).sort_values(["__time", "__row_id"])
    events = [list(row_ids) for user, row_ids in rows.groupby("user__key")["__row_id"] if user != "None"]
    train, validation, test = split_row_ids(project)
    assert (test, validation) == (
        {row_ids[-1] for row_ids in events if len(row_ids) > 1},
        {row_ids[-2] for row_ids in events if len(row_ids) > 2},
    )
    result, scores = project.fit_and_score()
    assert (result["trained_rows"], set(scores["__row_id"].to_pylist())) == (len(train), test)


def test_a_split_that_takes_over_from_a_holdout_never_holds_out_trained_rows(shop):
    holdout_rows = shop.fit("train.holdout=2h", end=DAY1)["eval_rows"]
    first, again = (shop.train("train.split={type: random, test: 0.5}", end=DAY1) for _ in range(2))
    assert first["trained_rows"] + first["eval_rows"] == holdout_rows
    assert again["version"] == first["version"]
