"""Without `embedding_l2`, the penalty is for each id of a batch and fades as the model trains."""

from collections import Counter

import numpy as np
import pytest

from features.columns.ragged import lengths_to_offsets
from tests.support.project import DAY1, DAY2, Project
from trainer.batch.packed_batch import PackedBatch
from trainer.embeddings.penalty import penalty_shares


def test_a_bags_share_is_the_mean_of_one_over_each_ids_count_in_its_field():
    rng = np.random.default_rng(0)
    fields = [[rng.integers(ids, size=rng.integers(4)).tolist() for _ in range(40)] for ids in (3, 50)] + [[[]] * 40]
    bags = [bag for field in fields for bag in field]
    ids, offsets = np.array([row for bag in bags for row in bag]), lengths_to_offsets(np.array(list(map(len, bags))))
    expected = []
    for field in fields:
        counts = Counter(row for bag in field for row in bag)
        expected.append([sum(1 / counts[row] / len(bag) for row in bag) for bag in field])
    shares = penalty_shares(PackedBatch(["a", "b", "c"], ids, offsets, None, np.empty((40, 0))))
    np.testing.assert_allclose(shares.T, expected, rtol=1e-6)


@pytest.mark.slow
def test_the_default_learns_a_weak_interaction_of_ids_with_many_events(project):
    rng = np.random.default_rng(0)
    for day, rows in ((DAY1, 60_000), (DAY2, 20_000)):
        user, item = rng.integers(12, size=(2, rows))
        chances = np.where(user % 2 == item % 2, 0.55, 0.45)
        project.write_events(day, user=user, item=item, clicked=rng.random(rows) < chances)
    features = {name: {"type": "id", "num_buckets": 12} for name in ("user", "item")}
    project.configure(features=features, train={"batch_size": 512}).fg()
    default, *fixed = (
        project.fit(*settings, restart=True)["metrics"]["auc"]
        for settings in ([], ["train.embedding_l2=0"], ["train.embedding_l2=0.1"])
    )
    assert default > max(fixed) - 0.003
    assert default > fixed[1] + 0.02


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], 0.01), (["train.embedding_l2=null"], 0.01), (["train.embedding_l2=0"], 0)]
)
def test_a_retrieval_model_has_a_fixed_penalty(tmp_path, overrides, expected):
    project = Project(tmp_path).configure(
        features={name: {"type": "id", "zch": {"size": 64}} for name in ("user", "item")},
        model={"type": "dssm"},
        catalogue={"item": "item"},
        retrieval={"user": "user"},
    )
    assert project.load(*overrides).train.embedding_l2 == expected
