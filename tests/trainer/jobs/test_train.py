"""What `recmill train` records in MLflow, and how it fails."""

import json

import pytest

from features.runtime.errors import RecmillError
from tests.support.checkpoints import interrupted_before_step
from tests.support.project import DAY1, DAY2, DAY3, DAY4, Project
from tests.support.simulated.shop import DAY_ROWS
from trainer.tracking.connection import connected


def test_the_next_job_registers_a_checkpoint_whose_registration_failed(shop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="Checkpoint 1 is saved.*gone"):
        patch.setattr("mlflow.pyfunc.save_model", lambda *_, **__: open("/gone/away"))  # noqa: SIM115
        shop.train()
    result = shop.train()
    assert (result["trained_rows"], result["version"]) == (0, 1)
    assert result["metrics"]["auc"] > 0.8


def test_the_run_holds_parameters_metrics_and_lineage(shop):
    result = shop.train()
    with connected(shop.load().tracking_uri) as client:
        run = client.get_run(result["run_id"])
        curve = client.get_metric_history(result["run_id"], "train_loss")
        assert client.get_model_version("test", "1").run_id == result["run_id"]
    assert {
        "model.type": "deepfm",
        "train.batch_size": "64",
        "labels.click": "clicked",
    }.items() <= run.data.params.items()
    assert result["metrics"].items() <= run.data.metrics.items()
    assert len(curve) == 3 * 24
    inputs = {logged.tags[0].value: logged.dataset.name for logged in run.inputs.dataset_inputs}
    assert inputs == {"training": f"test {DAY1}..{DAY3}", "evaluation": f"test {DAY4}..{DAY4}"}
    partitions = json.loads(next(shop.folder.glob("mlartifacts/**/partitions.json")).read_text())
    assert partitions["evaluation"][0]["content_fingerprint"] == shop.manifest(DAY4).content_fingerprint


def test_errors_name_an_oversized_table_and_a_damaged_database(project):
    project.configure(features={"user": {"type": "id", "hash_bucket_size": 10}}, train={"holdout": "0d"})
    project.write_events(DAY1, user=[1, 2])
    project.fg()
    project.write("bad.db", "not a database, though long enough to look like one")
    with pytest.raises(RecmillError, match=r"MLflow's database .*bad.db: .*not a database"):
        project.train("tracking.uri=sqlite:///bad.db")
    huge = f"features.user.hash_bucket_size={10**14}"
    project.fg(huge, rebuild=True)
    with pytest.raises(RecmillError, match="do not fit on .* that of user, with 100,000,000,000,000 rows"):
        project.fit(huge)


@pytest.mark.slow
def test_a_resumed_runs_report_counts_the_rows_of_the_whole_run(shop, monkeypatch):
    for step in (30, 55):
        with interrupted_before_step(monkeypatch, step):
            shop.train("train.checkpoint.every_steps=7")
    result = shop.train("tracking.report=true")
    with connected(shop.load().tracking_uri) as client:
        run = client.get_run(result["run_id"])
    (page,) = shop.folder.glob("mlartifacts/test/*/artifacts/report.html")
    assert f"trained on {3 * DAY_ROWS:,} rows of {DAY1}, {DAY2}, {DAY3}" in page.read_text()
    assert run.data.metrics["trained_rows"] == 3 * DAY_ROWS
    assert result["trained_rows"] == DAY_ROWS - 64  # only the rows of the last command
    assert len(json.loads(page.with_name("partitions.json").read_text())["training"]) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.schedule.type=cosine", "needs `steps`"),
        ("train.schedule.steps=5", "steps does not apply to a constant schedule"),
        ("train.dense_optimizer.momentum=0.9", "momentum is for sgd and rmsprop"),
        ("train.dense_optimizer.groups=[{match: 'top.*'}]", "matches no parameter.*deep.0.weight"),
        ("train.tables.usr.frozen=true", 'Did you mean "user"'),
        ("train.sample_weight=user", "feature user does not give one number"),
        ("train.patience=2", "patience needs validation rows"),
        ("train.monitor=gauc", "gauc needs metrics.group_by"),
        ("train={split: {type: random}, holdout: 2d}", "either holdout or split"),
        ("train.split={type: last_event}", "needs `by`"),
        ("metrics.slices=usr", 'metrics.slices: "usr" is not a label, a feature or a column'),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, override, message):
    with pytest.raises(RecmillError, match=message):
        Project(tmp_path).train(override)
