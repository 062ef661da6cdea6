import shutil
from functools import cache

import pytest

from tests.planted_tasks import model_of
from tests.planted_tastes import planted_tastes
from tests.trainer.models.conftest import one_thread  # noqa: F401

OPTIONS = {"tdm": ["model.depth=4", "model.beam=16", "model.dropout=0.05"], "ranker": ["model={type: deepfm}"]}


@pytest.fixture(scope="session")
def built_tastes(spark, built, tmp_path_factory):
    project = planted_tastes(tmp_path_factory.mktemp("tastes"))
    shutil.copy(built.folder / "mlflow.db", project.folder)
    project.fg()
    return project


@pytest.fixture
def tastes(built_tastes, tmp_path):
    return built_tastes.copy_to(tmp_path)


@pytest.fixture(scope="session")
def registry(built_tastes, tmp_path_factory):
    return built_tastes.copy_to(tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="session")
def trained(registry):
    """Gives a type's result and model, which is registered under that name."""

    @cache
    def of(kind):
        result = registry.train(f"name={kind}", f"model.type={kind}", *OPTIONS.get(kind, []))
        return result, model_of(registry, result, kind)

    return of
