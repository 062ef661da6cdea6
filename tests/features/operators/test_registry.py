"""A feature type is registered by its file alone."""

import sys

import pytest

from features.operators import registry, single_input
from tests.features.operators.computing import compute_feature

NEGATED = """
import pyarrow.compute as pc

from features.operators.base import Feature


class NegatedFeature(Feature):
    type_name = "{type_name}"
    output_kind = "numbers"

    def compute(self, inputs):
        return self.numeric_result(pc.negate(inputs[0].number()), inputs[0])
"""


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    """The path of a module that counts as one of features/operators/single_input."""
    monkeypatch.setattr(single_input, "__path__", [*single_input.__path__, str(tmp_path)])
    yield tmp_path / "negated.py"
    sys.modules.pop("features.operators.single_input.negated", None)


def test_a_new_file_gives_a_type_with_defaults_and_sequences(new_file, monkeypatch):
    new_file.write_text(NEGATED.format(type_name="negated"))
    monkeypatch.setitem(registry.FEATURE_TYPES, "negated", registry._find_feature_types()["negated"])
    assert compute_feature({"type": "negated", "default": 9}, x=["2", None]) == [-2, 9]
    assert compute_feature({"type": "negated", "sequence": {}}, x=["1;2"]) == [[[-1], [-2]]]


def test_a_name_that_is_taken_is_refused(new_file):
    new_file.write_text(NEGATED.format(type_name="raw"))
    with pytest.raises(TypeError, match='type_name "raw"'):
        registry._find_feature_types()
