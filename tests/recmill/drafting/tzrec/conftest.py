"""The fixture that converts a configuration's text."""

import pytest

from tests.recmill.drafting.tzrec.configs import DATA, Converted


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda features, model="", data=DATA, rest="": Converted(
        tmp_path, f"{features}\n{data}\nmodel_config {{ {model} }}\n{rest}"
    )
