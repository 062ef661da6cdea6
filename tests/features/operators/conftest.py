"""Files that feature definitions name."""

import pytest

from tests.support.project import Project
from tests.support.simulated.market import write_feature_files


@pytest.fixture
def feature_files(tmp_path, monkeypatch):
    """A project in the working folder, with the vocabulary, tokenizer and operator files that features name."""
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    write_feature_files(project)
    return project
