"""The committed reference is up to date, says what the models say, and has examples that work."""

import re

import pytest

import recmill
from docgen.generated_files import NOTICE, generated_files, stale_files
from docgen.pages.commands import all_commands
from tests.docs.fragments import parse_yaml
from tests.docs.pages import DOCS, read_fences
from tests.docs.validation import recmill_commands, validate_page
from tests.support.paths import ROOT
from tests.support.schema import schema_errors


def test_the_committed_files_are_up_to_date():
    assert not list(stale_files(ROOT)), "Run `make docs`, and commit the result."


def test_an_edited_missing_or_left_over_file_is_stale(tmp_path):
    for name, text in generated_files().items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "docs/reference/python.md").write_text("edited")
    (tmp_path / "recmill/pipeline.schema.json").unlink()
    (tmp_path / "docs/reference/pipeline/removed.md").write_text(NOTICE)
    (tmp_path / "docs/reference/by-hand.md").write_text("# Written by hand")
    assert {name: text is None for name, text in stale_files(tmp_path).items()} == {
        "docs/reference/python.md": False,
        "recmill/pipeline.schema.json": False,
        "docs/reference/pipeline/removed.md": True,
    }


@pytest.mark.parametrize(
    ("page", "heading", "facts"),
    [
        ("pipeline/train.md", "`train.batch_size`", "**Type:** integer > 0 · **Default:** `256`"),
        ("pipeline/train.md", "`train.split.type`", "**Type:** `random` or `last_event` · **Required**"),
        ("pipeline/train.md", "`train.tables.NAME.frozen`", "**Type:** boolean · **Default:** `false`"),
        ("pipeline/source.md", "`source.joins.N.since`", "**Type:** date (`YYYY-MM-DD`) · **Optional**"),
        ("pipeline/model.md", "`model.loss.gamma`", "**Type:** number ≥ 0 · **Default:** `2` · **Only for:** `focal`"),
        ("pipeline/quality.md", "`quality.max_drift`", "**Type:** number ≥ 0, or `null` · **Default:** `1`"),
        ("model-types.md", "`cin` (xdeepfm)", "**Type:** list of integers > 0 · **Default:** `[16, 16]`"),
    ],
)
def test_a_key_has_its_type_and_default(page, heading, facts):
    assert f"# {heading}\n\n{facts}\n" in generated_files()[f"docs/reference/{page}"]


def test_every_command_has_an_example_and_every_option_a_help_text():
    for _, name, command in all_commands():
        (example,) = re.findall(r"```sh\n(.*?)```", command.help, re.DOTALL)
        assert {" ".join(arguments[: len(name.split())]) for arguments in recmill_commands(example)} == {name}
        assert [parameter.name for parameter in command.params if not parameter.help] == [], name


@pytest.mark.parametrize("page", ["commands.md", "python.md", "pipeline/index.md", "pipeline/features_from.md"])
def test_the_examples_of_a_page_parse(tmp_path, page):
    validate_page(DOCS / "reference" / page, tmp_path)


def test_the_yaml_examples_of_keys_and_types_fit_the_schema():
    smallest = parse_yaml("{name: a, source: {path: a}, features: {a: {type: raw}}, model: {type: deepfm}}")
    pages = [ROOT / name for name in generated_files() if name.endswith(".md")]
    fences = [fence for page in pages for fence in read_fences(page) if fence.language == "yaml"]
    assert len(fences) > 50
    for fence in fences:
        content = parse_yaml(fence.text)
        if "model" in content:
            content["model"] = smallest["model"] | content["model"]
        assert schema_errors(content if "name" in content else smallest | content) == [], fence.place


def test_the_example_of_transform_runs(capsys):
    (example,) = [fence for fence in read_fences(DOCS / "reference/python.md") if "transform" in fence.text]
    exec(example.text, {"recmill": recmill})
    assert capsys.readouterr().out == "{'price': [0, 1, 2]}\n"
