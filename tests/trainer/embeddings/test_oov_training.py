"""The row that ids without a row of their own share."""

import numpy as np
import pytest

from tests.support.project import DAY1, DAY2, DAY3, hash_key


def test_unknown_rows_learn_what_newcomers_are_like(project):
    rng = np.random.default_rng(0)
    for number, day in enumerate((DAY1, DAY2, DAY3)):
        is_new = rng.random(1500) < 0.3
        users = np.where(is_new, 100 + 1500 * number + np.arange(1500), rng.integers(20, size=1500))
        project.write_events(day, user=users, clicked=rng.random(1500) < np.where(is_new, 0.9, 0.2))
    project.configure(features={"user": {"type": "id", "zch": {"size": 4096}}}, train={"batch_size": 32}).fg()
    scores = project.fit_and_score("train.embedding_l2=0")[1]["score"].to_numpy()  # L2 shrinks scores
    assert np.ptp(scores[is_new]) < 1e-6
    assert scores[is_new][0] == pytest.approx(0.9, abs=0.06)


def test_an_id_that_only_the_holdout_has_is_unknown(project):
    project.write_events(DAY1, user=["a", "b", "a", "b", "late", "later"])
    project.fg()
    scores = project.fit_and_score("train.holdout=50%")[1]["score"].to_pylist()
    assert hash_key("late") in project.zch_row_keys(DAY1, "user")
    assert scores[1] == pytest.approx(scores[2], abs=1e-7) != scores[0]
