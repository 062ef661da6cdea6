"""A pipeline that takes its data sections from another file."""

import pytest

from features.config.pipeline import DataPipeline
from features.config.pipeline_file import PipelineFile
from features.runtime.errors import RecmillError

UPSTREAM = """
name: production
source: {path: events.csv, time: time}
labels: {click: click}
catalogue: {item: item, features: [price]}
features:
  user: {type: id, zch: {size: 8}}
  item: {type: id, zch: {size: 8}}
  price: {type: raw}
  band: {type: raw, input: price, boundaries: [5], stub_type: true}
  seen: {type: history, by: user, input: [item, band]}
"""


@pytest.fixture
def load(tmp_path):
    def load_downstream(text):
        (tmp_path / "production.yaml").write_text(UPSTREAM)
        (tmp_path / "trial.yaml").write_text(f"features_from: production.yaml\n{text}")
        return DataPipeline.from_file(PipelineFile.read(tmp_path / "trial.yaml"))

    return load_downstream


def test_by_default_all_upstream_features_are_used(load):
    pipeline = load("name: trial")
    assert (pipeline.name, pipeline.built_by, pipeline.file.name) == ("trial", "production", "production.yaml")
    assert list(pipeline.stored) == ["user", "item", "price", "seen_item", "seen_band"]


def test_a_list_selects_features_and_keeps_what_they_need_out_of_the_model(load):
    pipeline = load("name: trial\nfeatures: [seen]")
    assert (list(pipeline.stored), pipeline.unused) == (["seen_item", "seen_band"], ["item"])
    assert pipeline.catalogue is None


def test_the_catalogue_keeps_only_selected_features(load):
    assert load("name: trial\nfeatures: [user, item]").catalogue.features == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: production", "set a `name` that differs from production"),
        ("name: trial\nlabels: {buy: buy}", "`labels` comes from the other pipeline"),
        ("name: trial\nretention: {days: 3}", "set days and map_days in production"),
        ("name: trial\nfeatures: {user: {type: id}}", "is a list of names"),
        ("name: trial\nfeatures: [band]", 'stores no "band". It has stub_type'),
        ("name: trial\nfeatures: [usr]", 'Did you mean "user"'),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(RecmillError, match=message):
        load(text)
