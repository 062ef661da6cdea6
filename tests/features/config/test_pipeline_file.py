"""What a pipeline file may do with YAML's aliases, and which keys its errors offer."""

import pytest

from features.config.feature_set import FeatureSet
from features.config.pipeline_file import PipelineFile
from features.runtime.errors import RecmillError
from tests.support.project import Project


def nested(first, form, levels):
    """Each level has ten of the one before."""
    lines = [f"  a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, levels)]
    return "\n".join(["airflow:", f"  a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested("[x]", "[{}]", 9), r"line \d: aliases repeat over 2,000,000 characters"),
        (nested("{k: x}", "{{<<: [{}]}}", 7), "aliases repeat over"),
        (nested("x" * 10_000, "[{}]", 4), "aliases repeat over"),
        ("airflow: &loop [*loop]", "inside its own anchor"),
        ("airflow:\n- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "nested over 50 deep"),
        ("airflow: " + "[" * 900 + "]" * 900, "nested over 50 deep"),
    ],
    ids=["lists", "merges", "long text", "circle", "chain", "brackets"],
)
def test_a_file_that_would_swell_is_refused_before_it_is_built(tmp_path, text, message):
    (path := tmp_path / "pipeline.yaml").write_text(text)
    with pytest.raises(RecmillError, match=message):
        PipelineFile.read(path)


def test_ordinary_anchors_and_merges_work(tmp_path):
    words = [f"word{n}" for n in range(2000)]
    lines = [f"  first: &shared {{type: id, vocab_list: {words}}}"]
    lines += [f"  f{n}: {{<<: *shared, input: c{n}}}" for n in range(40)]
    (path := tmp_path / "pipeline.yaml").write_text("\n".join(["features:", *lines]))
    assert PipelineFile.read(path).content["features"]["f39"] == {"type": "id", "vocab_list": words, "input": "c39"}


@pytest.mark.parametrize("slip", ["zzz", "loadedd", "fited", "steped"])
def test_the_keys_that_recmill_fills_in_are_not_offered(tmp_path, slip):
    with pytest.raises(RecmillError, match=f'unknown key "{slip}"') as error:
        Project(tmp_path).load(f"features.user.{slip}=1")
    offered = str(error.value).partition(f'"{slip}"')[2]
    assert not any(key in offered for key in ("loaded", "fitted", "stepped"))


def test_a_stored_definition_with_those_keys_still_loads():
    stored = {"type": "id", "vocab_file": "/gone/words.txt", "loaded": {"vocab_file": "tea\njam\n"}, "stepped": False}
    assert FeatureSet.parse({"features": {"word": stored | {"fitted": None}}}).table_heights() == {"word": 4}
