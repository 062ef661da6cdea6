"""Fixtures for the tests of which days a job builds."""

import pytest

from spark_jobs.runtime import session
from tests.spark_jobs.daily_logs import DATED_FOLDER_PATH, LIFETIME_COUNT_FEATURE, USER_FEATURE, write_days
from tests.support.project import Project


@pytest.fixture
def make_three_day_project(build_once):
    """Returns a factory: given a `source.path`, it copies a project with three built days and a `count` feature."""

    def copy(path=DATED_FOLDER_PATH):
        def build(folder):
            write_days(Project(folder), range(3), USER_FEATURE | LIFETIME_COUNT_FEATURE, path).fg()

        name = "three-days-by-folder" if path == DATED_FOLDER_PATH else "three-days-by-time"
        return Project.from_folder(build_once(name, build))

    return copy


@pytest.fixture
def forbid_spark(monkeypatch):
    """A function to call once set-up is done. From then on, a job that asks for Spark fails the test."""
    return lambda: monkeypatch.setattr(session, "get_or_open_session", lambda *_: pytest.fail("Spark was started"))
