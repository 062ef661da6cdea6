"""Files that feature definitions name."""

import pytest

from tests.support.project import Project
from tests.support.simulated.market import write_feature_files


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_feature_files(project := Project(tmp_path))
    return project
