"""The fixture that converts a configuration's text."""

import pytest

from tests.recmill.drafting.tzrec.configs import DATA, Converted


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """A function that joins the parts of a configuration's text and converts it."""
    monkeypatch.chdir(tmp_path)

    def convert_parts(features, model="", data=DATA, rest=""):
        return Converted(tmp_path, f"{features}\n{data}\nmodel_config {{ {model} }}\n{rest}")

    return convert_parts
