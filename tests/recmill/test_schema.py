"""`recmill schema`, and the copy of the schema beside each drafted pipeline file."""

import json
import os

import pytest

from features.config.pipeline_file import PipelineFile
from recmill.examples.pipeline_files import copy_example_pipeline
from recmill.schema import SCHEMA_FILE
from tests.support.commands import recmill_in_new_interpreter, recmill_in_process
from tests.support.schema import schema_errors

EDITOR_LINE = "# yaml-language-server: $schema=pipeline.schema.json\n"
TZREC_CONFIG = """
train_input_path: "events.csv"
data_config { label_fields: "clicked" }
feature_configs { id_feature { feature_name: "user" expression: "user:user" num_buckets: 10 embedding_dim: 8 } }
model_config {
  feature_groups { group_name: "all" feature_names: "user" group_type: DEEP }
  multi_tower { towers { input: "all" mlp { hidden_units: [8] } } final { hidden_units: [4] } }
}
"""


def draft(way, folder):
    """Drafts `folder/drafts/pipeline.yaml`."""
    (folder / "events.csv").write_text("user,clicked\n" + "".join(f"u{n % 7},{n % 2}\n" for n in range(100)))
    (folder / "tzrec.config").write_text(TZREC_CONFIG)
    if way == "example":  # as `demo` and `data get` do
        return copy_example_pipeline("shop", folder / "drafts")
    process = recmill_in_process("init", *way.split(), "--output", "drafts/pipeline.yaml", cwd=folder)
    assert process.returncode == 0, process.stderr
    return folder / "drafts/pipeline.yaml"


every_way_to_draft = pytest.mark.parametrize("way", ["events.csv", "--from-tzrec tzrec.config", "example"])


def test_it_prints_the_schema_without_loading_the_models():
    process = recmill_in_new_interpreter("schema", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "train" in json.loads(process.stdout)["properties"]
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_output_replaces_an_older_schema_and_no_other_file(tmp_path):
    (tmp_path / "old.json").write_text(SCHEMA_FILE.read_text()[:500])
    (tmp_path / "pipeline.yaml").write_text("name: mine")
    for name in ("old.json", "new/schema.json"):
        assert recmill_in_process("schema", "--output", name, cwd=tmp_path).returncode == 0
        assert (tmp_path / name).read_text() == SCHEMA_FILE.read_text()
    refused = recmill_in_process("schema", "--output", "pipeline.yaml", cwd=tmp_path)
    assert refused.returncode == 2 and "is not recmill's schema" in refused.stderr
    assert (tmp_path / "pipeline.yaml").read_text() == "name: mine"


@every_way_to_draft
def test_a_draft_points_editors_at_a_schema_that_it_fits(tmp_path, way):
    path = draft(way, tmp_path)
    assert path.read_text().startswith(EDITOR_LINE)
    assert path.with_name("pipeline.schema.json").read_text() == SCHEMA_FILE.read_text()
    assert schema_errors(PipelineFile.read(path).content) == []


@every_way_to_draft
def test_a_draft_leaves_a_users_file_of_the_schemas_name_alone(tmp_path, way):
    (tmp_path / "drafts").mkdir()
    (tmp_path / "drafts/pipeline.schema.json").write_text("{}")
    assert "yaml-language-server" not in draft(way, tmp_path).read_text()
    assert (tmp_path / "drafts/pipeline.schema.json").read_text() == "{}"
