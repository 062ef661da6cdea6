"""Reading a pipeline file's YAML, its aliases, and `--set`."""

import pytest

from features.config.pipeline_file import PipelineFile
from features.runtime.errors import RecmillError


def nested_aliases(innermost, template, levels):
    """YAML in which each level puts ten aliases of the previous level into `template`."""
    lines = [f"  a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, levels)]
    return "\n".join(["airflow:", f"  a0: &a0 {innermost}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b", 'line 2: .*"name" is given twice'),
        ("source: {path: a/{dt}}", "put quotes around"),
        ("", "not a pipeline file"),
        (b"name: caf\xe9", "not UTF-8"),
    ],
)
def test_bad_yaml_is_explained(project, text, message):
    project.write("pipeline.yaml", text)
    with pytest.raises(RecmillError, match=message):
        project.load()


def test_yaml_leaves_words_and_ids_as_written(project):
    pipeline = project.load(
        "features.c={type: id, vocab_list: [no, 010, 2025-03-01, 12:30]}", "train.dense_optimizer.lr=1e-2"
    )
    assert pipeline.data.features["c"].vocab_list == ["no", "010", "2025-03-01", "12:30"]
    assert pipeline.train.dense_optimizer.lr == 0.01


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_aliases("[x]", "[{}]", 9), r"line \d: aliases repeat over 2,000,000 characters"),
        (nested_aliases("{k: x}", "{{<<: [{}]}}", 7), "aliases repeat over"),
        (nested_aliases("x" * 10_000, "[{}]", 4), "aliases repeat over"),
        ("airflow: &loop [*loop]", "inside its own anchor"),
        ("airflow:\n- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "nested over 50 deep"),
        ("airflow: " + "[" * 900 + "]" * 900, "nested over 50 deep"),
    ],
    ids=["lists", "merges", "long text", "circle", "chain", "brackets"],
)
def test_aliases_or_nesting_that_would_expand_too_far_are_refused(tmp_path, text, message):
    path = tmp_path / "pipeline.yaml"
    path.write_text(text)
    with pytest.raises(RecmillError, match=message):
        PipelineFile.read(path)


def test_ordinary_anchors_and_merges_work(tmp_path):
    words = [f"word{n}" for n in range(2000)]
    lines = [f"  first: &shared {{type: id, vocab_list: {words}}}"]
    lines += [f"  f{n}: {{<<: *shared, input: c{n}}}" for n in range(40)]
    path = tmp_path / "pipeline.yaml"
    path.write_text("\n".join(["features:", *lines]))
    assert PipelineFile.read(path).content["features"]["f39"] == {"type": "id", "vocab_list": words, "input": "c39"}


def test_an_override_changes_one_user_of_an_anchor(project):
    shared = {"type": "id", "zch": {"size": 8}}
    features = project.configure(features={"a": shared, "b": shared}).load("features.a.zch.size=99").data.features
    assert (features["a"].zch.size, features["b"].zch.size) == (99, 8)
