"""Fixtures for the tests of which days a job builds."""

import pytest

from spark_jobs.runtime import session
from tests.spark_jobs.daily_logs import BY_FOLDER, COUNT_EVER, USER, write_days
from tests.support.project import Project


@pytest.fixture
def three_days(build_once):
    """A function of `source.path`, which returns a copy of a project that has built three days with a count."""

    def copy(path=BY_FOLDER):
        def build(folder):
            write_days(Project(folder), range(3), USER | COUNT_EVER, path).fg()

        name = "three-days-by-folder" if path == BY_FOLDER else "three-days-by-time"
        return Project.from_folder(build_once(name, build))

    return copy


@pytest.fixture
def forbid_spark(monkeypatch):
    """A function to call once set-up is done. From then on, a job that asks for Spark fails the test."""
    return lambda: monkeypatch.setattr(session, "launched_session", lambda *_: pytest.fail("Spark was started"))
