"""Several ranks train the model that one does."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3
from tests.support.simulated.shop import DAY_ROWS

SHARDINGS = ["table_wise", "row_wise", "column_wise", "replicated"]
# SGD shows a gradient of the wrong scale, which Adagrad would hide. Adam turns a rounding error into a whole step.
SGD = ["train.dense_optimizer={type: sgd, lr: 0.1, momentum: 0.5}", "train.sparse_optimizer={type: sgd, lr: 1}"]
MIXED = "train.tables={user: {sharding: row_wise}, items: {sharding: replicated}, tags: {sharding: column_wise}}"


@pytest.fixture
def bags(project):
    """A mean-pooled bag with rows on every shard beside a sum-pooled one, and ids that are evicted and come back."""
    rng = np.random.default_rng(0)
    for number, day in enumerate((DAY1, DAY2, DAY3)):
        lists = [[str(n) for n in rng.integers(11, size=rng.integers(4))] for _ in range(131)]
        project.day(day, user=rng.integers(30, size=131) + 9 * number, tags=lists, x=rng.random(131))
    features = {
        "tags": {"type": "id", "num_buckets": 11, "pooling": "mean"},
        "user": {"type": "id", "zch": {"size": 39, "buckets": 3}},
        "summed": {"type": "id", "input": "tags", "zch": {"size": 4091}},
        "tiny": {"type": "id", "input": "user", "hash_bucket_size": 1},
        "x": {"type": "raw"},
    }
    project.configure(features=features, train={"batch_size": 13}).fg()
    return project


def test_two_ranks_match_one_with_every_sharding_at_once(bags):
    tables = ", ".join(
        f"{n}: {{sharding: {s}}}" for n, s in zip(("tiny", "tags", "summed", "user"), SHARDINGS, strict=True)
    )
    settings = [*SGD, "train.clip_norm=0.3", "train.accumulate=2"]
    one, two = (
        bags.train(*settings, "name=one"),
        bags.train(*settings, f"train.tables={{{tables}}}", "train.pipelined=true", nproc=2),
    )
    assert_same_tensors(read_checkpoint(bags), read_checkpoint(bags, "one"), 1e-5)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_two_ranks_match_one_for_each_sharding(bags, optimizer):
    settings = SGD if optimizer == "sgd" else [SGD[0], f"train.sparse_optimizer.type={optimizer}"]
    one = bags.train(*settings, "name=one")
    for sharding in ["auto", *SHARDINGS]:
        if (sharding, optimizer) != ("column_wise", "rowwise_adagrad"):  # there each block has its own state
            two = bags.train(*settings, f"name={sharding}", f"train.sharding={sharding}", nproc=2)
            assert_same_tensors(read_checkpoint(bags, sharding), read_checkpoint(bags, "one"), 1e-5)
            assert (two["trained_rows"], two["eval_rows"]) == (262, 131)
            assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-5)


@pytest.mark.slow
def test_a_checkpoint_moves_between_shardings_and_ranks_with_its_optimizers_state(bags):
    """On the way the table of users grows, which moves rows from one rank to another."""
    grown, days = "features.user.zch={size: 200, buckets: 2}", ["train.holdout=0d", SGD[0]]
    for name, first, second in (("one", {}, {}), ("test", {"nproc": 2}, {"nproc": 3})):
        bags.train(*days, f"name={name}", "train.sharding=replicated", end=DAY1, **first)
        bags.train(*days, f"name={name}", "train.sharding=row_wise", grown, **second)
    assert len(checkpoint_records(bags)[-1]["pieces"]["user"]) == 3
    assert read_checkpoint(bags)["table-user/momentum1"].sum() > 0
    assert_same_tensors(read_checkpoint(bags), read_checkpoint(bags, "one"), 1e-5)


def test_a_day_with_fewer_rows_than_ranks_trains_and_evaluates(project):
    project.day(DAY1, user=["a"], clicked=[1]), project.day(DAY2, user=["a", "b"], clicked=[1, 0]), project.fg()
    one, three = project.train("name=one"), project.train("train.sharding=table_wise", nproc=3)  # two have no table
    assert (three["trained_rows"], three["eval_rows"]) == (1, 2)
    assert three["metrics"] == pytest.approx(one["metrics"], abs=1e-6)


@pytest.mark.slow
def test_the_metrics_of_two_ranks_are_scikit_learns_and_an_error_reaches_the_user(shop):
    result = shop.train(MIXED, nproc=2)
    scored = shop.holdout_scores(result).to_pydict()
    assert len(set(scored["__row_id"])) == result["eval_rows"] == DAY_ROWS
    assert 0.8 < result["metrics"]["auc"] == pytest.approx(roc_auc_score(scored["click"], scored["score"]), abs=1e-9)
    with pytest.raises(RecmillError, match="do not fit on cpu.*each of 2 ranks"):
        shop.train("train.memory=1KB", restart=True, nproc=2)
