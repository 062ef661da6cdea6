import pytest

from features.runtime.errors import RecmillError
from tests.support.project import Project


@pytest.fixture
def plain(tmp_path):
    return Project(tmp_path)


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
        ("features.x={type: raw, boundaries: [2, 1]}", "must rise"),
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
def test_a_mistake_is_named(plain, override, message):
    with pytest.raises(RecmillError, match=message):
        plain.load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b", 'line 2: .*"name" is given twice'),
        ("source: {path: a/{dt}}", "put quotes around"),
        ("", "not a pipeline file"),
        (b"name: caf\xe9", "not UTF-8"),
    ],
)
def test_bad_yaml(plain, text, message):
    plain.write("pipeline.yaml", text)
    with pytest.raises(RecmillError, match=message):
        plain.load()


def test_yaml_leaves_words_and_ids_as_written(plain):
    pipeline = plain.load(
        "features.c={type: id, vocab_list: [no, 010, 2025-03-01, 12:30]}", "train.dense_optimizer.lr=1e-2"
    )
    assert pipeline.data.features["c"].vocab_list == ["no", "010", "2025-03-01", "12:30"]
    assert pipeline.train.dense_optimizer.lr == 0.01


def test_paths_resolve_against_the_file_and_do_not_change_the_meaning(plain, monkeypatch):
    pipeline = plain.load("source.delimiter=::", "source.path={dt}/log")
    assert (pipeline.data.store, pipeline.data.source.path) == (f"{plain.folder}/store", f"{plain.folder}/{{dt}}/log")
    assert pipeline.data.data_spec() == plain.load("source.delimiter=::", "store=s3://bucket/x").data.data_spec()
    assert pipeline.tracking_uri == f"sqlite:///{plain.folder}/mlflow.db"
    assert plain.load("tracking.uri=sqlite:////tmp/other.db").tracking_uri == "sqlite:////tmp/other.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    assert pipeline.tracking_uri == "http://127.0.0.1:1"


def test_an_override_changes_one_user_of_an_anchor(plain):
    shared = {"type": "id", "zch": {"size": 8}}
    features = plain.configure(features={"a": shared, "b": shared}).load("features.a.zch.size=99").data.features
    assert (features["a"].zch.size, features["b"].zch.size) == (99, 8)
