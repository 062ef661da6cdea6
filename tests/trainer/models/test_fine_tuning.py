"""Fine-tuning with other features or tasks keeps a weight only where it means what it meant before."""

import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from tests.support.models import assert_scores_alike
from tests.support.project import DAY1
from tests.support.simulated.tasks import FEATURES

REORDERED = {name: FEATURES[name] for name in ("noise", "seen", "price", "item", "user")}


def holdout_scores_after_fit(project, *overrides, **options):
    scores_file = project.folder / "scores.parquet"
    project.fit("train.batch_size=2048", *overrides, scores_file=scores_file, **options)
    return pq.read_table(scores_file)


def holdout_scores_after_fine_tuning(project, *overrides):
    """Starts the model `tuned` from `test`, with learning rates so low that no weight moves."""
    frozen = "train.sparse_optimizer.lr=1e-12", "train.dense_optimizer.lr=1e-12"
    return holdout_scores_after_fit(project, *frozen, "name=tuned", *overrides, init_from="test", start=DAY1)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["wide_and_deep", "rocket_launching", "mmoe", "ple"])
def test_weights_follow_their_features_when_those_are_reordered(tasks_project, model_type):
    before = holdout_scores_after_fit(tasks_project.configure(model={"type": model_type, "tasks": ["click", "buy"]}))
    after = holdout_scores_after_fine_tuning(tasks_project.configure(features=REORDERED))
    assert_scores_alike(before.select(["score_click", "score_buy"]), after)


@pytest.mark.parametrize("model", [{"type": "masknet"}, {"type": "deepfm", "groups": {"fm": ["user", "item"]}}])
def test_a_model_without_input_columns_keeps_only_its_tables(tasks_project, model, capsys):
    holdout_scores_after_fit(tasks_project.configure(model=model | {"tasks": ["click"]}))
    holdout_scores_after_fine_tuning(tasks_project.configure(features=REORDERED))
    assert "only its tables are kept" in " ".join(capsys.readouterr().err.split())
    tuned = read_checkpoint(tasks_project, "tuned")
    original = read_checkpoint(tasks_project)
    assert_same_tensors(tuned["table-user/weight"], original["table-user/weight"], 1e-6)


def test_a_new_task_must_come_after_the_old_ones(tasks_project):
    before = holdout_scores_after_fit(tasks_project.configure(model={"type": "shared_bottom", "tasks": ["click"]}))
    with pytest.raises(RecmillError, match="tasks are click.*add new ones after them"):
        holdout_scores_after_fine_tuning(tasks_project, "model.tasks=[buy, click]")
    after = holdout_scores_after_fine_tuning(tasks_project, "model.tasks=[click, buy]")
    assert_scores_alike(before.select(["score"]), after)
