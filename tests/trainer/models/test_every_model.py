"""Every model goes through the same training, resuming, export and scoring."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from features.config.pipeline import MULTI_TASK_TYPES
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.models import assert_scores_alike, registered_model
from tests.support.project import DAY1
from tests.support.simulated.tasks import ROWS, holdout_rows
from trainer.models import MODEL_TYPES
from trainer.models.layers.sequence_encoders import ENCODERS

CASES = {
    kind: {"type": kind, "tasks": ["click", "buy"] if kind in MULTI_TASK_TYPES else ["click"]} for kind in MODEL_TYPES
}
CASES["din"]["tasks"] = ["again"]
CASES |= {
    f"{name} encoder": {"type": kind, "encoder": name, "tasks": ["again"]}
    for name, kind in zip(
        [name for name in ENCODERS if name != "din"], ("dlrm", "deepfm", "mmoe", "dcn_v2", "dlrm", "dlrm"), strict=True
    )
}
CASES["parts"] = {
    "type": "xdeepfm",
    "tasks": {"click": {"loss": "focal"}, "buy": {"loss": {"type": "jrc", "session": "user"}}},
    "task_weights": "pareto",
    "number_embeddings": [{"type": "autodis", "features": "price"}, "mlp"],
    "selection": True,
    "groups": {"wide": ["user", "item"]},
    "norm": "batch",
    "dropout": 0.1,
}
# The best possible is 0.9.
LEARNT, LINEAR = 0.75, 0.6


def test_a_linear_model_sees_none_of_the_signals(built_tasks):
    def columns(rows):
        own = rows.to_pydict()
        ids = [np.eye(10)[own[name]] for name in ("user", "item", "noise")]
        seen = [np.bincount(past, minlength=10) for past in own["seen_item"]]
        return np.column_stack([*ids, seen, own["price"]])

    train, test = pq.read_table(built_tasks.folder / f"events/{DAY1}/part.parquet"), holdout_rows(built_tasks)
    for label in ("clicked", "bought", "repeated"):
        linear = LogisticRegression(max_iter=1000).fit(columns(train), train[label].to_numpy())
        assert roc_auc_score(test[label].to_numpy(), linear.decision_function(columns(test))) < LINEAR


def test_no_model_sees_the_sequence_signal_without_the_history(store):
    features = {name: own for name, own in store.sections["features"].items() if name != "seen"}
    assert store.configure(features=features, model=CASES["din"]).train()["metrics"]["auc"] < LINEAR


@pytest.mark.parametrize("case", CASES)
def test_it_learns_resumes_and_scores_raw_rows_as_it_did_the_holdout(store, case):
    kept = {"checkpoint": {"every_steps": 300, "keep_last": 2}}
    unbroken = store.configure(model=CASES[case], train=store.sections["train"] | kept).train()
    tasks, weights = list(CASES[case]["tasks"]), read_checkpoint(store)
    aucs = [unbroken["metrics"][f"auc/{task}" if tasks[1:] else "auc"] for task in tasks]
    assert min(aucs) > LEARNT, aucs

    # As if it had been killed after its checkpoint.
    assert [each["steps"] for each in checkpoint_records(store)] == [300, 313]
    (store.folder / "store/checkpoints/test/_checkpoint-000002.json").unlink()
    resumed = store.train()
    assert resumed["trained_rows"] == ROWS[0] - 300 * 64
    assert_same_tensors(read_checkpoint(store), weights)

    scores = registered_model(store, resumed).predict(holdout_rows(store))
    assert scores.column_names == ["score", *(f"score_{task}" for task in tasks if tasks[1:])]
    assert_scores_alike(scores, store.holdout_scores(unbroken))


SGD = ["train.dense_optimizer={type: sgd, lr: 0.05}", "train.sparse_optimizer={type: sgd, lr: 1}"]


@pytest.mark.parametrize(
    ("model", "sharding"),
    [
        ({"type": "ple", "encoder": "din", "tasks": ["again", "buy", "click"], "task_weights": "pareto"}, "row_wise"),
        pytest.param(
            {"type": "rocket_launching", "encoder": "dot", "tasks": ["buy"]}, "replicated", marks=pytest.mark.slow
        ),
        pytest.param(
            {"type": "wukong", "encoder": "self_attention", "tasks": ["click"]}, "column_wise", marks=pytest.mark.slow
        ),
    ],
    ids=["ple", "rocket_launching", "wukong"],
)
def test_two_ranks_train_the_model_that_one_does(store, model, sharding):
    settings = [*SGD, "train.batch_size=601", "train.accumulate=2", f"train.sharding={sharding}"]
    one, two = store.configure(model=model).train(*settings, "name=one"), store.train(*settings, nproc=2)
    assert_same_tensors(read_checkpoint(store), read_checkpoint(store, "one"), 1e-4)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-3)


def test_with_batch_norms_two_ranks_score_as_their_export_does(store):
    """Each rank's statistics are of its own rows. The last batch, of 8 rows, is too short to have any."""
    result = store.configure(model=CASES["din"] | {"norm": "batch"}).train("train.batch_size=357", nproc=2)
    assert read_checkpoint(store)["dense/deep.1.num_batches_tracked"] == ROWS[0] // 357
    assert_scores_alike(registered_model(store, result).predict(holdout_rows(store)), store.holdout_scores(result))
