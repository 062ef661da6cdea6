"""A weight is carried over only to where it means what it meant."""

import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from tests.support.models import assert_scores_alike
from tests.support.project import DAY1
from tests.support.simulated.tasks import FEATURES

QUICK = ["train.batch_size=2048"]
STILL = [*QUICK, "train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12", "name=tuned"]
REORDERED = {name: FEATURES[name] for name in ("noise", "seen", "price", "item", "user")}


@pytest.mark.parametrize("kind", ["wide_and_deep", "rocket_launching", "mmoe", "ple"])
def test_weights_follow_their_features_to_other_places(store, kind):
    old = store.configure(model={"type": kind, "tasks": ["click", "buy"]}).train(*QUICK)
    tuned = store.configure(features=REORDERED).train(*STILL, init_from="test", start=DAY1)
    assert_scores_alike(*(store.holdout_scores(each).select(["score_click", "score_buy"]) for each in (old, tuned)))


@pytest.mark.parametrize("model", [{"type": "masknet"}, {"type": "deepfm", "groups": {"fm": ["user", "item"]}}])
def test_a_model_that_cannot_tell_its_columns_keeps_only_its_tables(store, model, capsys):
    store.configure(model=model | {"tasks": ["click"]}).train(*QUICK)
    store.configure(features=REORDERED).train(*STILL, init_from="test", start=DAY1)
    assert "only its tables are kept" in " ".join(capsys.readouterr().err.split())
    assert_same_tensors(
        read_checkpoint(store, "tuned")["table-user/weight"], read_checkpoint(store)["table-user/weight"], 1e-6
    )


def test_tasks_keep_their_places(store):
    old = store.configure(model={"type": "shared_bottom", "tasks": ["click"]}).train(*QUICK)
    with pytest.raises(RecmillError, match="tasks are click.*add new ones after them"):
        store.train(*STILL, "model.tasks=[buy, click]", init_from="test", start=DAY1)
    tuned = store.train(*STILL, "model.tasks=[click, buy]", init_from="test", start=DAY1)
    assert_scores_alike(store.holdout_scores(old).select(["score"]), store.holdout_scores(tuned))
