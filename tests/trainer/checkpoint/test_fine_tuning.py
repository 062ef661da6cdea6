"""`--init-from` takes over what still applies of another model's checkpoint."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.project import DAY3, Project, hash_key, nth_day
from tests.support.simulated.shop import DAY_ROWS


@pytest.mark.slow
@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_fine_tuning_with_new_features_begins_with_the_old_models_scores(shop, model):
    shop.configure(model={"type": model}).fit(scores_file=shop.folder / "old.parquet")
    added = {"kind": {"type": "id", "input": "item", "zch": {"size": 32}}, "cost": {"type": "raw", "input": "price"}}
    shop.configure(features=added | shop.sections["features"]).fg(rebuild=True)
    frozen = ["train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12", "name=tuned"]
    shop.fit(*frozen, init_from="test", scores_file=shop.folder / "tuned.parquet")
    before, after = (pq.read_table(shop.folder / f"{name}.parquet")["score"] for name in ("old", "tuned"))
    # The new feature's random initial embeddings enter DeepFM's pairwise term directly, so it needs more tolerance.
    np.testing.assert_allclose(after, before, atol=0.03 if model == "deepfm" else 1e-5)
    assert checkpoint_records(shop, "tuned")[0]["steps"] == 2 * checkpoint_records(shop)[0]["steps"]
    assert (
        read_checkpoint(shop, "tuned")["table-user/momentum1"] >= read_checkpoint(shop)["table-user/momentum1"]
    ).all()

    shop.fit(
        *frozen,
        "train.sparse_optimizer.type=sgd",
        start=DAY3,
        init_from=f"{shop.store.root.path}/checkpoints/test@1",
        fresh_optimizer=True,
    )
    assert checkpoint_records(shop, "tuned")[-1]["steps"] == 24
    assert_same_tensors(
        read_checkpoint(shop, "tuned")["table-user/weight"], read_checkpoint(shop)["table-user/weight"], 1e-6
    )


def test_fine_tuning_on_the_same_store_goes_on_with_the_new_days(shop):
    shop.fit(end=DAY3)
    shop.fit()
    assert shop.fit("name=tuned", init_from="test@1")["trained_rows"] == DAY_ROWS
    assert_same_tensors(read_checkpoint(shop, "tuned"), read_checkpoint(shop))
    for origin, overrides, message in [
        ("test", [], "has trained on all of these rows"),
        ("test@7", [], 'no checkpoint "7". It has 1, 2 and latest'),
        ("tset", [], "no checkpoints in .*tset"),
        ("test@1", ["train.sparse_optimizer.type=sgd"], "Add --fresh-optimizer"),
        ("test@1", ["model.embedding_dim=8"], "has vectors of 20 numbers, and this model's have 12"),
    ]:
        with pytest.raises(RecmillError, match=message):
            shop.fit("name=other", *overrides, init_from=origin)


def test_fine_tuning_keeps_the_ids_of_later_days_and_holds_out_no_row_that_was_learnt(shop, tmp_path_factory):
    shop.fit("train.holdout=0d")
    shop.fg("features.price.default=1", rebuild=True)
    assert shop.fit("features.price.default=1", "name=tuned", init_from="test")["eval_rows"] == 0

    old = read_checkpoint(shop)
    other = Project(tmp_path_factory.mktemp("other"))
    other.write_events(nth_day(9), user=[2**53 + 50])
    other.write_events(nth_day(10), user=2**53 + np.arange(30, 50))
    other.fg()
    frozen = "train={holdout: 0d, sparse_optimizer: {lr: 1e-12}}"
    other.fit(frozen, init_from=f"{shop.store.root.path}/checkpoints/test")
    new = read_checkpoint(other)
    keys = [hash_key(2**53 + user) for user in range(30, 51)]
    rows = [[tensors["table-user/keys"].tolist().index(key) for key in keys] for tensors in (old, new)]
    assert_same_tensors(new["table-user/weight"][rows[1]], old["table-user/weight"][rows[0]], 1e-6)
