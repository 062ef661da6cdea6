"""The checks and defaults of a pipeline as a whole."""

import pytest

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from tests.support.project import Project


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("featurs={}", 'unknown key "featurs". Did you mean "features"'),
        ("source.delimeter=;", 'source: unknown key "delimeter". Did you mean "delimiter"'),
        ("features.user.zch.min_cuont=2", 'features.user.zch: unknown key "min_cuont". Did you mean "min_count"'),
        ("train.batchsize=2", 'train: unknown key "batchsize". Did you mean "batch_size"'),
        ("features.user.type=idd", 'features.user: unknown type "idd". Did you mean "id"'),
        ("model.type=deep_fm", 'Did you mean "deepfm"'),
        ("source.format=parquett", 'Did you mean "parquet"'),
        ("model.label=clik", 'Did you mean "click"'),
        ("labels=null", "labels is required"),
        ("train.batch_size=0", "train.batch_size: should be greater than 0"),
        ("train.holdout=7", "expected days"),
        ("train.holdout=2h", "needs source.time"),
        ("source.timezone=Mars/Olympus", "not a time zone"),
        ("features.user.hash_bucket_size=5", "exactly one of"),
        ("features.user.zch.buckets=64", "no room"),
        ("features.x={type: raw, boundaries: [2, 1]}", "must be in increasing order"),
        ("features.x={type: combo, input: a, hash_bucket_size: 4}", "takes 2 to 16"),
        ("features.Click={type: raw}", "already the name"),
        ("features.dt={type: raw}", "day of a partition"),
        ("source.keep=user", "already the name"),
        ("labels.click=a >", 'labels.click: "a >" is not a Spark SQL expression'),
        ("source.where=a > 1; drop table x", "one expression"),
        ("source.where=a in (select 1)", "one expression"),
        ("name=../up", "use letters"),
        ("train", "expected KEY=VALUE"),
        ("name.x=1", 'no "x" to set'),
    ],
)
def test_a_mistake_is_named(project, override, message):
    with pytest.raises(RecmillError, match=message):
        project.load(override)


def test_paths_resolve_against_the_file_and_are_not_in_the_data_spec(project, monkeypatch):
    pipeline = project.load("source.delimiter=::", "source.path={dt}/log")
    assert (pipeline.data.store, pipeline.data.source.path) == (
        f"{project.folder}/store",
        f"{project.folder}/{{dt}}/log",
    )
    assert pipeline.data.data_spec() == project.load("source.delimiter=::", "store=s3://bucket/x").data.data_spec()
    assert pipeline.tracking_uri == f"sqlite:///{project.folder}/mlflow.db"
    assert project.load("tracking.uri=sqlite:////tmp/other.db").tracking_uri == "sqlite:////tmp/other.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    assert pipeline.tracking_uri == "http://127.0.0.1:1"


@pytest.mark.parametrize("typo", ["zzz", "loadedd", "fited", "steped"])
def test_internal_keys_are_not_suggested_for_a_typo(tmp_path, typo):
    with pytest.raises(RecmillError, match=f'unknown key "{typo}"') as error:
        Project(tmp_path).load(f"features.user.{typo}=1")
    offered = str(error.value).partition(f'"{typo}"')[2]
    assert not any(key in offered for key in ("loaded", "fitted", "stepped"))


def test_a_stored_definition_with_internal_keys_loads():
    stored = {"type": "id", "vocab_file": "/gone/words.txt", "loaded": {"vocab_file": "tea\njam\n"}, "stepped": False}
    assert FeatureSet.parse({"features": {"word": stored | {"fitted": None}}}).table_heights() == {"word": 4}
